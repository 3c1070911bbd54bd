"""Fitting methods, and selecting their precision, hyperparameters and recipe on validation data."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from ..detectors.base import Detector, Hyperparameters
from ..errors import UserError
from ..names import Variant
from ..replicas.sampler import ReplicaSpec
from .fit import fit_candidates
from .precision import fit_with_precision_fallback
from .replica_checks import select_accuracy_preserving_sampler
from .scoring import Candidate, compute_device_scores
from .views import DataSource, DataSources, Views

log = logging.getLogger(__name__)
Sweep = list[dict[str, Any]]  # each candidate's settings, with its validation AUROC
CandidateGroup = list[Candidate]  # the candidates for one result


@dataclass
class Method:
    """A detector with the hyperparameter values and replica specs to select from."""

    detector: Detector
    grid: list[Hyperparameters]  # [{}] keeps the configured hyperparameters
    specs: list[ReplicaSpec]  # one is selected for each replica count and variant
    variants: dict[ReplicaSpec, Variant] = field(default_factory=dict)

    def group_specs(self) -> list[list[ReplicaSpec]]:
        """Return the specs to select from for each result, in the order of the results."""
        groups = defaultdict(list)
        for spec in self.specs:
            groups[spec.count, repr(self.variants.get(spec))].append(spec)
        return list(groups.values())


def fit_and_select_methods(
    methods: Sequence[Method],
    get_datasets: Callable[[str], DataSources],
    precision: str,
    device: torch.device,
) -> tuple[dict[Candidate, Sweep], str]:
    """Return the best fitted candidate of each group of specs, and the precision."""
    grids = [_validate_method(method, get_datasets("fp32")) for method in methods]

    def fit(sets: DataSources) -> dict[Candidate, Sweep]:
        return _select_candidates(_fit_groups(methods, grids, sets), sets)

    return fit_with_precision_fallback(fit, get_datasets, precision, device)


def _validate_method(method: Method, sets: DataSources) -> list[Hyperparameters]:
    """Return the usable part of the method's grid. It raises before any image is read."""
    detector, grid = method.detector, method.grid
    name, can_select = detector.name, "val" in sets and "ood_val" in sets
    if detector.needs_training_set and "train" not in sets:
        raise UserError(f"{name} needs a training set. Add `train:` or --id-train.")
    if detector.needs_validation_set and len(sets.get("val", ())) < 2:
        raise UserError(f"{name} needs an ID validation set. Add `val:` or --id-val.")
    if len(method.group_specs()) < len(method.specs) and not can_select:
        raise UserError("Choosing among recipes needs ID and OOD validation sets. Give one.")
    for spec in (spec for spec in method.specs if spec.count):
        detector.check_recipe(spec.sampler.recipe)
    if len(grid) > 1 and not can_select:
        log.warning(f"No sweep for {name}: it needs ID and OOD validation sets.")
        grid = [{}]
    has_bank = detector.needs_training_set or "K" in detector.get_hyperparameters()
    return _filter_grid(detector, grid, len(sets.get("train", ())) if has_bank else 0)


def _filter_grid(
    detector: Detector, grid: list[Hyperparameters], train_size: int
) -> list[Hyperparameters]:
    """Return the values that are valid for `train_size`, or else the configured ones."""
    errors = [detector.get_validation_error(values, train_size) for values in grid]
    if all(errors) and (error := detector.get_validation_error({}, train_size)):
        raise UserError(f"{detector.name}: {error}. Change it in {detector.name}.yml.")
    for error in dict.fromkeys(filter(None, errors)):
        log.warning(f"The sweep of {detector.name} skips a value: {error}.")
    return [values for values, error in zip(grid, errors, strict=True) if not error] or [{}]


def _fit_groups(
    methods: Sequence[Method], grids: list[list[Hyperparameters]], sets: DataSources
) -> list[CandidateGroup]:
    """Return the distinct fitted candidates of each group of specs."""
    check_sampler = cache(lambda sampler: select_accuracy_preserving_sampler(sampler, sets["val"]))
    groups: list[CandidateGroup] = []
    for method, grid in zip(methods, grids, strict=True):
        can_check_recipe = "val" in sets and not method.detector.reads_images
        for specs in method.group_specs():
            groups.append([])
            for spec in specs:
                if spec.count and spec.is_recipe_guessed and can_check_recipe:
                    spec = replace(spec, sampler=check_sampler(spec.sampler))
                groups[-1] += (Candidate(method.detector, values, spec) for values in grid)
    fitted = fit_candidates([candidate for group in groups for candidate in group], sets)
    return [
        list({(repr(fitted[c].hyperparameter_values), c.spec): fitted[c] for c in group}.values())
        for group in groups
    ]


def _select_candidates(groups: list[CandidateGroup], sets: DataSources) -> dict[Candidate, Sweep]:
    """Select each group's first candidate with the highest validation AUROC, as OpenOOD does."""
    aurocs: dict[Candidate, float] = {}
    if candidates := [candidate for group in groups if len(group) > 1 for candidate in group]:
        [id_scores], [ood_scores] = (score_set(sets[n], candidates, n) for n in ("val", "ood_val"))
        is_id = np.arange(id_scores.shape[1] + ood_scores.shape[1]) < id_scores.shape[1]
        for candidate, scores in zip(candidates, np.hstack([id_scores, ood_scores]), strict=True):
            aurocs[candidate] = 100 * float(roc_auc_score(is_id, scores))
    sweeps = {}
    for group in groups:
        best = max(group, key=lambda candidate: aurocs.get(candidate, 0))
        sweeps[best] = [c.to_dict() | {"val_AUROC": aurocs[c]} for c in group if c in aurocs]
    return sweeps


def _score_batch(views: Views, candidates: Sequence[Candidate]) -> list[Tensor]:
    return [compute_device_scores(views, candidates)]


def score_set(
    source: DataSource,
    candidates: Sequence[Candidate],
    set_name: str,
    score_batch: Callable[..., list[Tensor]] = _score_batch,
) -> list[np.ndarray]:
    """Return the results of `score_batch` for all of `source`, each copied to the host once.

    The first is the (candidates, images) scores, which must be finite.
    """
    batches = source.map_batches(partial(score_batch, candidates=candidates), set_name)
    arrays = [torch.cat(parts, -1).cpu().numpy() for parts in zip(*batches, strict=True)]
    for candidate, scores in zip(candidates, arrays[0], strict=False):
        if not np.isfinite(scores).all():
            name, image = candidate.detector.name, int(np.isfinite(scores).argmin())
            raise UserError(
                f"{name} has no finite score for {set_name}: {source.get_image_name(image)}."
            )
    return arrays
