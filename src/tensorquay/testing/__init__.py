"""For testing plugins, and programs that use tensorquay."""
