"""The Python entry points: `evaluate`, `fit_detector`, `extract` and `ArrayDetector`."""
