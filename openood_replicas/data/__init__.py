"""Benchmarks, image lists, folders, MedMNIST and the demo."""
