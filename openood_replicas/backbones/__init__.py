"""Inspection of networks, feature extraction, and the inference backends."""
