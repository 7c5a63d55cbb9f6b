"""Python's file objects, TensorFlow's file functions, and copying, over any filesystem."""
