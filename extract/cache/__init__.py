"""The cache format, its writer and its reader."""
