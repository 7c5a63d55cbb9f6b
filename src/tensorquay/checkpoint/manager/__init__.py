"""A training run's checkpoints: numbered steps, retention and background saves."""

from tensorquay.checkpoint.manager.run import CheckpointManager

__all__ = ["CheckpointManager"]
