"""TensorFlow's checkpoint, the tensor bundle: ``PREFIX.index`` and ``PREFIX.data-*``."""
