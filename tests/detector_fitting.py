"""Fitting any detector on synthetic outputs."""

from types import SimpleNamespace

import support
import torch


def solve_head_weight(outputs):
    """Return the (classes, features) weight that maps the features to the logits."""
    return (torch.linalg.pinv(outputs.features.double()) @ outputs.logits.double()).T


def fit_on_outputs(detector, outputs, labels, rotated=None):
    """Fit `detector`. Only one that needs a linear head is given a head."""
    if not detector.needs_linear_head:
        return support.fit_on_outputs(detector, outputs, labels, rotated)
    detector.start(len(labels))
    for rows in torch.arange(len(labels)).split(37):
        detector.partial_fit(outputs[rows], labels[rows])
    detector.finish(SimpleNamespace(get_head_weight=lambda: solve_head_weight(outputs)))
    return detector
