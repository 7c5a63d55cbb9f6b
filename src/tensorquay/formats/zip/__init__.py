"""Zip archives, which both PyTorch and NumPy keep their tensors in.

`zipfile` wants a stream with a position, and a request or two for each member. Here a member is a
byte range that the planner reads.
"""
