"""Augmentation recipes, sampling and reduction."""
