"""Reads tensors of any format: slicing, coalescing, parallelism and verification, written once."""

from tensorquay.formats.planner.execution import Estimate, Planner
from tensorquay.formats.planner.memory import allocate
from tensorquay.formats.planner.regions import Read, Region

__all__ = ["Estimate", "Planner", "Read", "Region", "allocate"]
