"""Saved detectors: calibration, verdicts and the file format."""
