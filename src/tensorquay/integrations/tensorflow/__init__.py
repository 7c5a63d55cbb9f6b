"""Our filesystems inside TensorFlow: ``register("s3")``, and ``s3://`` works in all of it."""

from tensorquay.integrations.tensorflow.registration import register

__all__ = ["register"]
