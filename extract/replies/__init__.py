"""Replies of target models: sampled here or imported, and stored beside the activations."""
