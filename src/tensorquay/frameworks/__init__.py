"""NumPy, torch and JAX arrays behind one interface."""
