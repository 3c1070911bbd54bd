"""Functions, estimators, pytorch-ood detectors and postprocessors as a `Detector`."""
