"""Detectors that read the replies instead of the prompt."""
