"""`audit()`: the `audit` command from Python."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config.option_fields import accept_options
from ..config.options import AUDIT_OPTIONS
from ..config.resolver import RunConfig, create_argument_layer, resolve_config
from ..data.duplicates import compute_fingerprints, group_duplicates
from ..data.splits import get_image_names
from ..deploy.audit_report import AuditReport, AuditRow
from ..deploy.outliers import MIN_IMAGE_COUNT, find_label_errors, find_outliers
from ..errors import UserError
from .fit_defaults import open_fit_job
from .linear_probe import extract_training_features


@accept_options(AUDIT_OPTIONS)
def audit(images: Any, **options: Any) -> AuditReport:
    """Find the outliers, likely label errors and duplicates among `images`.

    Args:
        images: A directory, with or without a subdirectory for each class, or any `id_train` set.
        **options: The options.

    Returns:
        The report. Its `rows` have the columns of the command's CSV file.
    """
    return audit_images(images, resolve_config(create_argument_layer(**options)))


def audit_images(images: Any, config: RunConfig) -> AuditReport:
    """Audit `images` with the backbone and the preprocessing that `fit` would use."""
    if isinstance(images, str | Path) and not Path(images).expanduser().exists():
        raise UserError(f"{images} does not exist. Expected a directory, or a list or CSV file.")
    layer = create_argument_layer(id_train=images, head="probe" if config.arch else None)
    job, benchmark = open_fit_job(config.with_layers(layer))
    image_set = benchmark.get_split("train")
    model = job.load_model(job.checkpoints[0], benchmark)
    if not config.is_explicit("arch"):  # the default backbone sees the whole frame
        model.resize_crop = replace(model.resize_crop, squash=True)
    hashes, thumbnails = compute_fingerprints(image_set, model.resize_crop, config.num_workers)
    features, _ = extract_training_features(
        model, benchmark, job.config.precision, job.open_datasets
    )
    groups = group_duplicates(hashes, thumbnails, features, strict=True)
    if (count := len(np.unique(groups))) < MIN_IMAGE_COUNT:
        raise UserError(
            f"An audit needs at least {MIN_IMAGE_COUNT} images, and there are {count} without "
            "duplicates."
        )
    labels, classes = image_set.labels, list(benchmark.classes or range(benchmark.num_classes))
    scores, is_outlier = find_outliers(features, labels, groups)
    probabilities, suggestions, is_mislabeled = find_label_errors(features, labels, groups)
    is_mislabeled &= ~is_outlier  # An outlier belongs to no class.

    group_sizes, group_numbers = np.bincount(groups), dict[int, int]()
    for group in groups[group_sizes[groups] > 1]:
        group_numbers.setdefault(group, len(group_numbers) + 1)
    rows = [
        AuditRow(
            image=name,
            label=classes[labels[index]],
            score=round(-float(scores[index]), 3),
            is_outlier=bool(is_outlier[index]),
            suggested_label=classes[suggestions[index]] if is_mislabeled[index] else None,
            is_mislabeled=bool(is_mislabeled[index]),
            duplicate_group=group_numbers.get(groups[index]),
        )
        for index, name in enumerate(get_image_names(image_set))
    ]
    return AuditReport(rows, image_set, model.resize_crop, probabilities)
