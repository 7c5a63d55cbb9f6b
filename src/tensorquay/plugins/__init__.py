"""Plugin tables, their validation, and the registry that maps schemes to filesystems."""
