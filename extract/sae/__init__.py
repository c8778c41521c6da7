"""Sparse autoencoders: loading one, training one, and adding its features to a cache."""
