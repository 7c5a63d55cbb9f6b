"""NumPy's files: ``.npy``, one array, and ``.npz``, a zip archive of them."""
