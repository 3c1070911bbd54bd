"""Fitting any number of detectors in one pass over the training set."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ..detectors.base import DETECTORS, Detector, Outputs
from ..detectors.fusion import EXTRA_BACKBONE_TERMS, Fusion
from ..device import copy_to_device
from ..replicas.sampler import ReplicaSpec, Sampler
from .image_source import ImageSource
from .replica_checks import has_replica_feature_shift
from .scoring import Candidate, compute_detector_inputs
from .views import DataSource, DataSources, Views, iter_outputs

Fit = tuple[Detector, Sampler | None]  # the sampler, if any, augments the training images
# The precision and bank checks read a sample again. Of a larger set, that is a small fraction.
_MAX_RETAINED_TRAIN_SIZE = 16_384


@dataclass
class SourceFitData:
    """The `FitData` of `sets`. `sampler`, if any, augments the training images."""

    sets: DataSources
    sampler: Sampler | None

    def iter_outputs(self, split: str) -> Iterator[tuple[Outputs, Tensor]]:
        sampler = self.sampler if split == "train" else None
        return iter_outputs(self.sets[split], partial(_get_bank_outputs, sampler=sampler), split)

    def get_rotated_outputs(self, rows: np.ndarray) -> Outputs:
        subset = self.sets["train"].select_rows(rows)
        batches = iter_outputs(subset, lambda views: views.get_rotated_outputs(), "rotating")
        return Outputs.from_batches(outputs for outputs, _ in batches)

    def get_head_weight(self) -> Tensor | None:
        subset = self.sets["train"].select_rows(np.arange(min(2, len(self.sets["train"]))))
        [weights] = subset.map_batches(lambda views: views.get_head_weight(), "finding the head")
        return next(iter(weights), None)


def fit_candidates(
    candidates: Sequence[Candidate], sets: DataSources
) -> dict[Candidate, Candidate]:
    """Map each candidate to one with a fitted copy of its detector. Equal fits are shared."""
    fitted = _fit_copies(
        {candidate: _add_regularized_defaults(candidate) for candidate in candidates}, sets
    )
    has_shift = cache(lambda sampler: has_replica_feature_shift(sampler, sets["train"]))
    refits = {}
    for candidate, fitted_candidate in fitted.items():
        detector, spec = fitted_candidate.detector, candidate.spec
        is_sensitive = detector.has_read_training_set and not detector.tolerates_replicas
        if spec.count and spec.bank == "auto" and is_sensitive and has_shift(spec.sampler):
            spec = replace(spec, bank="augmented")
            refits[candidate] = replace(fitted_candidate, detector=candidate.detector, spec=spec)
    for name in dict.fromkeys(candidate.detector.name for candidate in refits):
        logging.getLogger(__name__).warning(
            f"Replicas fall outside the clean fit, so replica_{name} is fitted on replicas."
        )
    fitted |= _fit_copies(refits, sets)
    plain_names = {candidate.detector.name for candidate in candidates if not candidate.spec.count}
    scaler, adapted = _ValidationScaler(sets), {}
    for candidate, fitted_candidate in fitted.items():
        has_baseline = candidate.detector.name in plain_names  # only then is a gain reported
        adapted[candidate] = scaler.adapt_candidate(fitted_candidate, has_baseline)
    return adapted


def refit_candidate(candidate: Candidate, sets: DataSources) -> Candidate:
    """Return `candidate` fitted on `sets`, with the same hyperparameters and bank."""
    fitted = _fit_copies({candidate: candidate}, sets)[candidate]
    return _ValidationScaler(sets).adapt_candidate(fitted, has_baseline=False)


def _add_regularized_defaults(candidate: Candidate) -> Candidate:
    """Add the detector's regularized defaults, for replicas and for adaptive defaults."""
    detector, spec = candidate.detector, candidate.spec
    if not (detector.use_adaptive_defaults or (spec.count and spec.bank == "auto")):
        return candidate
    defaults = detector.regularized_defaults
    defaults = {key: defaults[key] for key in defaults if key not in detector.explicit_keys}
    return replace(candidate, hyperparameter_values=defaults | candidate.hyperparameter_values)


def _fit_copies(
    candidates: dict[Candidate, Candidate], sets: DataSources
) -> dict[Candidate, Candidate]:
    """Fit one copy of a detector for each bank and each value of its fit hyperparameters."""
    fits: dict[object, Fit] = {}
    fitted = {}
    for key, candidate in candidates.items():
        fit_values = candidate.detector.get_fit_hyperparameters(candidate.hyperparameter_values)
        sampler = candidate.spec.bank_sampler
        if (fit_key := (id(candidate.detector), sampler, repr(fit_values))) not in fits:
            detector = copy.copy(candidate.detector)
            vars(detector).update(fit_values)
            fits[fit_key] = detector, sampler
        fitted[key] = replace(candidate, detector=fits[fit_key][0])
    fit_detectors(list(fits.values()), sets)
    return fitted


class _ValidationScaler:
    """Runs `fit_validation` once for each training fit and replica spec."""

    def __init__(self, sets: DataSources) -> None:
        self.sets = sets
        self._detectors: dict[tuple[int, ReplicaSpec | None], Detector] = {}

    def adapt_candidate(self, candidate: Candidate, has_baseline: bool) -> Candidate:
        detector, spec, clean_detector = candidate.detector, candidate.spec, None
        if detector.needs_validation_set:
            if has_baseline and spec.count:
                clean_detector = self._fit_validation(detector, replace(spec, count=0))
            detector = self._fit_validation(detector, spec)
        values = detector.adapt_hyperparameters(candidate.hyperparameter_values)
        extra_detector = self._extra_detector if detector.extra_backbone else None
        return Candidate(detector, values, spec, clean_detector, extra_detector)

    @cached_property
    def _extra_detector(self) -> Detector:
        """The fusion of the extra backbone, fitted and scaled on its clean outputs."""
        sets = {name: source.extra for name, source in self.sets.items()}  # type: ignore[attr-defined]
        detector = Fusion(EXTRA_BACKBONE_TERMS)
        fit_detectors([(detector, None)], sets)
        batches = iter_outputs(sets["val"], lambda views: views.clean, "scaling")
        detector.fit_validation(Outputs.from_batches(outputs for outputs, _ in batches))
        return detector

    def _fit_validation(self, detector: Detector, spec: ReplicaSpec) -> Detector:
        if (key := (id(detector), spec if spec.count else None)) not in self._detectors:
            self._detectors[key] = scaled = copy.copy(detector)
            scaled.state = dict(detector.state)
            get_outputs = partial(compute_detector_inputs, spec=spec)
            batches = iter_outputs(self.sets["val"], get_outputs, "scaling")
            scaled.fit_validation(Outputs.from_batches(outputs for outputs, _ in batches))
        return self._detectors[key]


def fit_detectors(fits: Sequence[Fit], sets: DataSources) -> None:
    """Fit each detector in place."""
    for detector, _ in fits:
        detector.state = {}
    if streaming_fits := [fit for fit in fits if fit[0].needs_training_set]:
        train = sets["train"]
        # Only an adapted method makes a pass of its own over the training set.
        is_only_pass = all(detector.name in DETECTORS for detector, _ in fits)
        if (
            isinstance(train, ImageSource)
            and is_only_pass
            and len(train) > _MAX_RETAINED_TRAIN_SIZE
        ):
            train = replace(train, is_read_again=False)
        _stream_training_batches(streaming_fits, train)
    for detector, sampler in fits:
        detector.finish(SourceFitData(sets, sampler))


def _get_bank_outputs(views: Views, sampler: Sampler | None) -> Outputs:
    return views.get_replica_outputs(sampler, [0]) if sampler else views.clean


def _stream_training_batches(fits: Sequence[Fit], train: DataSource) -> None:
    row_masks = np.zeros((len(fits), len(train)), bool)
    for row_mask, (detector, _) in zip(row_masks, fits, strict=True):
        row_mask[detector.select_train_rows(len(train))] = True
        detector.start(int(row_mask.sum()))
    samplers = list(dict.fromkeys(sampler for _, sampler in fits))
    is_used = row_masks.any(0)
    train, row_masks = train.select_rows(np.flatnonzero(is_used)), row_masks[:, is_used]

    def get_tensors(views: Views) -> list[Tensor]:
        return [views.labels, *(t for s in samplers for t in _get_bank_outputs(views, s).tensors)]

    for labels, *tensors in train.map_batches(get_tensors, "fitting"):
        tensor_count = len(tensors) // len(samplers)
        for row_mask, (detector, sampler) in zip(row_masks[:, : len(labels)], fits, strict=True):
            outputs = Outputs.from_tensors(
                tensors[tensor_count * samplers.index(sampler) :][:tensor_count]
            )
            if row_mask.all():
                detector.partial_fit(outputs, labels)
            elif row_mask.any():
                rows = torch.from_numpy(np.flatnonzero(row_mask))
                device_rows = copy_to_device(rows, outputs.features.device)
                detector.partial_fit(outputs[device_rows], labels[rows])
        row_masks = row_masks[:, len(labels) :]
