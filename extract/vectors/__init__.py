"""Probe vectors for Active Attention Probing: their file, and how they are learned."""
