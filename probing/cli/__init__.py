"""The `lodo` command: a thin skin over the Python API."""
