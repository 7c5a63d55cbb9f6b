"""Computing graphs a window at a time, within a memory budget."""
