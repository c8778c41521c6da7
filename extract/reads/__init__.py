"""What is taken from a forward pass."""
