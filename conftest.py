"""pytest only accepts plugins from the top-level conftest."""

pytest_plugins = ["tensorquay.testing.fixtures"]
