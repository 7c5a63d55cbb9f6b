"""Stored formats. Each describes its tensors; one planner reads them all."""
