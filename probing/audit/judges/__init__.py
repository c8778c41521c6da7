"""Judges: each says, for every reply, whether the attack worked."""
