"""Scores against what the model really did."""
