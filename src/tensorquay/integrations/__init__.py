"""Adapters that let other libraries use tensorquay. Each imports its library."""
