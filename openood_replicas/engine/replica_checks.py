"""Checks of a recipe on ID images: its accuracy loss, and the shift of its features."""

import logging
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..detectors.base import sample_indices
from ..device import copy_to_device
from ..replicas.recipe import load_recipe
from ..replicas.sampler import ReplicaSpec, Sampler
from .views import DataSource, Views, iter_outputs

log = logging.getLogger(__name__)
_FALLBACK_RECIPES = ("flip", "nudge")  # in order of decreasing strength
_IMAGE_COUNT, _REPLICA_COUNT = 512, 4
_MAX_ACCURACY_LOSS = 0.02
_STANDARD_ERROR_COUNT = 2  # by which a loss must exceed the limit
_MAX_DISTANCE_RATIO = 1.1  # of a replica to its clean image


def select_accuracy_preserving_sampler(sampler: Sampler, val: DataSource) -> Sampler:
    """Return `sampler`, or a milder one if its accuracy loss is significantly above the limit."""
    subset, name = val.select_rows(sample_indices(len(val), 0, _IMAGE_COUNT)), sampler.recipe.name
    start = _FALLBACK_RECIPES.index(name) + 1 if name in _FALLBACK_RECIPES else 0
    for fallback in _FALLBACK_RECIPES[start:] if len(subset) > 1 else ():
        batches = subset.map_batches(partial(_compute_losses, sampler), "checking the recipe")
        losses = torch.cat([batch for [batch] in batches]).cpu()
        lower_bound = losses.mean() - _STANDARD_ERROR_COUNT * losses.std() / len(losses) ** 0.5
        if lower_bound <= _MAX_ACCURACY_LOSS:
            break
        log.warning(
            f"The guessed recipe {sampler.recipe.name} costs {100 * losses.mean():.1f} points of "
            f"validation accuracy, so replicas use the milder {fallback}."
        )
        sampler = replace(sampler, recipe=load_recipe(fallback))
    return sampler


def _compute_losses(sampler: Sampler, views: Views) -> list[Tensor]:
    """Return [each image's correctness minus its replicas' mean correctness]."""
    spec = ReplicaSpec(sampler, _REPLICA_COUNT).deduplicate_replicas()
    sampler, indices = spec.sampler, range(spec.count)
    outputs = [views.clean, *(views.get_replica_outputs(sampler, [index]) for index in indices)]
    predictions = torch.stack([output.logits.argmax(1) for output in outputs])
    is_correct = (predictions == copy_to_device(views.labels, predictions.device)).float()
    return [is_correct[0] - is_correct[1:].mean(0)]


def has_replica_feature_shift(sampler: Sampler, train: DataSource) -> bool:
    """Return whether replicas activate feature channels that clean training images do not."""
    subset = train.select_rows(sample_indices(len(train), 0, _IMAGE_COUNT))
    getters = (lambda views: views.clean), (lambda views: views.get_replica_outputs(sampler, [0]))
    scans = (iter_outputs(subset, getter, "checking the bank") for getter in getters)
    clean, replicas = (F.normalize(torch.cat([o.features for o, _ in scan])) for scan in scans)
    if not clean.shape[1]:  # the network gives logits only
        return False
    variance, mean = torch.var_mean(clean[::2], 0)  # fitted on even rows, measured on odd ones
    variance = variance.clamp(min=1e-12 * variance.max())
    clean_distances, replica_distances = (
        ((features[1::2] - mean).square() / variance).sum(1) for features in (clean, replicas)
    )
    return bool((replica_distances / clean_distances).median() > _MAX_DISTANCE_RATIO)
