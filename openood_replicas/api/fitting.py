"""`fit_detector()`: the `fit` command from Python."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones.model import Model
from ..config.option_fields import accept_options
from ..config.options import FIT_OPTIONS
from ..config.resolver import RunConfig, create_argument_layer, resolve_config
from ..data.benchmark import Benchmark
from ..data.benchmark_config import BenchmarkConfig
from ..data.images import ImageSet
from ..data.pixel_range import infer_pixel_range
from ..data.sources import open_image_set
from ..data.splits import read_grouping
from ..deploy.batch import format_crop_notice
from ..deploy.calibration import StoppingRule, check_calibration_count
from ..deploy.detector import CalibratedDetector
from ..deploy.held_out import (
    Splits,
    check_accuracy,
    check_groups_disjoint,
    create_splits,
    format_accuracy,
    format_class_false_alarms,
    index_sets,
)
from ..deploy.reference_images import ReferenceImages
from ..deploy.scorer import Scorer
from ..engine.selection import Method, fit_and_select_methods
from ..engine.views import iter_outputs
from ..errors import UserError
from ..networks.copies import copy_for_inference
from ..replicas.recipe import StepRecipe
from .fit_defaults import has_published_weights, open_fit_job
from .job import Job
from .known_bad import (
    add_known_bad_detector,
    open_examples,
    remove_examples,
    remove_examples_from_benchmark,
)
from .linear_probe import extract_training_features

_NO_VALIDATION_SET = (
    "The network may have been trained on the training images, so they cannot set its threshold. "
    "Add held-out images with --id-val."
)
_MAX_OOD_VALIDATION_COUNT = 1000  # to score for the report
_EXAMPLES = "ood_train"  # the name of the known-bad examples among the `near` sets


@accept_options(FIT_OPTIONS)
def fit_detector(  # noqa: D417 (accept_options documents the options)
    network: nn.Module | None = None,
    id_data: str | Path | BenchmarkConfig | None = None,
    postprocessor: Any = None,
    **options: Any,
) -> CalibratedDetector:
    """Fit one detector and calibrate its threshold. `id_train` alone is enough.

    With no network, checkpoint or `arch`, the backbone is DINOv2-S.

    Args:
        **options: The options.

    Returns:
        The detector. Its `report` holds the lines that the command prints.
    """
    options |= {"network": network, "id_data": id_data, "postprocessor": postprocessor}
    return fit_and_calibrate(resolve_config(create_argument_layer(**options)))


def fit_and_calibrate(config: RunConfig) -> CalibratedDetector:
    """Fit a detector, and calibrate it on images that no other step has used."""
    if not config.cache:  # The duplicate search, the probe and the detector share features.
        with TemporaryDirectory(prefix="openood-replicas-") as directory:
            layer = create_argument_layer(cache=True, cache_dir=directory)
            return fit_and_calibrate(config.with_overrides(layer))
    rate = config.false_alarm_rate
    job, benchmark = open_fit_job(config)
    if len(job.checkpoints) > 1:
        raise UserError(f"{config.root} holds several seeds. Name one with --checkpoint.")
    examples = None
    if config.ood_train is not None:
        examples = open_examples(config.ood_train, job.cache_directory)
        benchmark = remove_examples_from_benchmark(benchmark, examples)
    model, splits = _load_model_and_split_data(job, benchmark, examples)
    benchmark = replace(benchmark, train=splits.training, val=splits.validation)
    if examples:
        if not (benchmark.train and len(benchmark.val or ()) > 1 and model.info.feature_size):
            raise UserError(
                "--ood-train needs a network with features, and ID training and validation sets. "
                "Add --id-train and --id-val."
            )
        benchmark.near = {_EXAMPLES: examples}
    model = job.fit_probes(model, benchmark)

    detector, predictions = _fit_uncalibrated(job, model, benchmark)
    detector.seen_hashes = torch.tensor(splits.seen_hashes.tolist(), dtype=torch.int64)
    calibration_predictions = detector.set_threshold(splits.calibration, config.group)
    if len(predictions):
        calibration_labels = splits.calibration.labels[: len(calibration_predictions)]
        labels = np.concatenate([benchmark.get_split("val").labels, calibration_labels])
        predictions = np.concatenate([predictions, calibration_predictions])
        if model.notes.get("head") == "probe" and not config.allow_chance:
            check_accuracy(predictions, labels, is_probe=True)
        detector.report += format_accuracy(predictions, labels, detector.classes)
    if len(calibration_predictions) and model.num_classes == benchmark.num_classes:
        detector.report += format_class_false_alarms(
            detector.unsorted_scores, splits.calibration.labels, detector.classes, rate
        )
    detector.report += [detector.guarantee.format_false_alarm_rate(), *splits.report]
    if examples:
        detector.report.append(f"It has learned from {len(examples)} known-bad images.")
    if benchmark.ood_val and not benchmark.is_builtin:
        verdicts = detector(benchmark.ood_val.sample(_MAX_OOD_VALIDATION_COUNT))
        detector.report.append(
            f"At a rate of {rate:g}, it flags {np.mean([v.is_ood for v in verdicts]):.1%} of "
            f"{len(verdicts)} OOD validation images. This is optimistic if a sweep used them."
        )
    if notice := format_crop_notice(splits.calibration, model.resize_crop):
        detector.report.append(notice)
    if (precision := detector.scorer.precision) != "fp32":
        detector.report.append(f"It scores in {precision}, and in fp32 on a machine without it.")
    return detector


def _load_model_and_split_data(
    job: Job, benchmark: Benchmark, examples: ImageSet | None
) -> tuple[Model, Splits]:
    """Return the model, with any probe still unfitted, and the splits."""
    config = job.config
    rate, calibration = config.false_alarm_rate, None
    grouping = None if config.group is None else read_grouping(config.group)
    if config.calibration is not None:
        calibration = open_image_set(config.calibration, cache_directory=job.cache_directory)
        if examples:
            calibration = remove_examples(calibration, examples, "calibration")
        check_calibration_count(len(calibration), rate)
    split_training_set = bool(
        has_published_weights(config) and benchmark.train and not benchmark.val
    )
    if not (benchmark.val or calibration or split_training_set):
        raise UserError(_NO_VALIDATION_SET)

    model = job.load_model(job.checkpoints[0], benchmark)
    is_probe = model.notes.get("head") == "probe"
    if split_training_set and not is_probe and model.num_classes == benchmark.num_classes:
        raise UserError(f"{_NO_VALIDATION_SET}\nIf it was not, add --head probe.")
    # The copy is unaffected if the user goes on training the network.
    model = replace(model, network=copy_for_inference(model.network))
    if config.arch and not config.is_explicit("arch"):  # the default backbone sees the whole frame
        model.resize_crop = replace(model.resize_crop, squash=True)
    if calibration:  # These ID images may determine the pixel range too.
        model.resize_crop = infer_pixel_range(
            model.resize_crop, replace(benchmark, test=calibration)
        )

    def extract_features(images: ImageSet) -> Tensor:
        # int8 would be calibrated on these images, and again on the final training set.
        precision = "auto" if config.precision == "int8" else config.precision
        return extract_training_features(
            model, replace(benchmark, train=images), precision, job.open_datasets
        )[0]

    sets = {"training": benchmark.train, "validation": benchmark.val, "calibration": calibration}
    image_sets = {name: images for name, images in sets.items() if images}
    if grouping:
        check_groups_disjoint(image_sets, grouping)
    # Near duplicates are searched for with a probe's backbone, whose features are cached.
    finds_near_duplicates = is_probe and model.is_published and not benchmark.is_builtin
    indexed_sets = index_sets(
        image_sets,
        model.resize_crop,
        extract_features if finds_near_duplicates else None,
        config.num_workers,
    )
    splits = create_splits(indexed_sets, rate, grouping, split_training_set)
    check_calibration_count(len(splits.calibration), rate)
    return model, splits


def _fit_uncalibrated(
    job: Job, model: Model, benchmark: Benchmark
) -> tuple[CalibratedDetector, np.ndarray]:
    """Return the detector, and the validation set's predicted classes if they have labels."""
    config, method = job.config, _create_method(job, model, benchmark)
    if config.early_stop and not (method.specs[0].count and benchmark.val):
        raise UserError("--early-stop needs a replica_ postprocessor and an ID validation set.")
    has_same_classes = model.num_classes == benchmark.num_classes
    predictions, reference_images = np.empty(0, np.int64), None
    with job.open_datasets(model, benchmark) as get_datasets:
        if benchmark.val and has_same_classes and model.num_classes > 1:
            source = get_datasets("bf16" if config.precision == "bf16" else "fp32")["val"]
            batches = iter_outputs(source, lambda views: views.clean, "accuracy")
            predictions = torch.cat([batch.logits.argmax(1).cpu() for batch, _ in batches]).numpy()
            # A probe has few validation images, so it is checked with the calibration images.
            if model.notes.get("head") != "probe" and not config.allow_chance:
                check_accuracy(predictions, benchmark.val.labels, is_probe=False)
        [candidate], precision = fit_and_select_methods(
            [method], get_datasets, config.precision, job.device
        )
        if _EXAMPLES in benchmark.near:
            sets = get_datasets(precision)
            candidate = add_known_bad_detector(candidate, sets, sets[f"near/{_EXAMPLES}"])
        scorer = Scorer(model, candidate, job.device)
        scorer.precision = precision if scorer.supports_precision(precision) else "fp32"
        if precision == "int8":
            int8_source: Any = next(iter(get_datasets(precision).values()))
            scorer.int8_tensors = int8_source.backbone.converted
        if config.pictures and benchmark.train:
            source = get_datasets(precision)["train"]
            reference_images = ReferenceImages.from_images(
                benchmark.train, source, model.resize_crop
            )
    candidate.detector.set_hyperparameters(candidate.hyperparameter_values)
    rate = config.false_alarm_rate
    if config.early_stop:
        running_scores = scorer.compute_running_scores(benchmark.get_split("val"))
        scorer.stopping_rule = StoppingRule.fit(running_scores, rate)
    class_names = (has_same_classes and benchmark.classes) or model.info.class_names
    classes: list[int | str] = list(class_names or range(model.num_classes))
    return CalibratedDetector(scorer, {}, rate, classes, reference_images), predictions


def _create_method(job: Job, model: Model, benchmark: Benchmark) -> Method:
    """Return the job's method without its clean baseline."""
    method = job.create_methods(model, benchmark)[-1]
    replica_count = max(spec.count for spec in method.specs)
    method.specs = [spec for spec in method.specs if spec.count == replica_count]
    if not all(isinstance(spec.sampler.recipe, StepRecipe) for spec in method.specs):
        raise UserError("A Python transform cannot be saved. Write the recipe as YAML.")
    return method
