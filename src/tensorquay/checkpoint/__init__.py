"""Saving and loading whole states."""
