"""`fit --ood-train`: reading the known-bad examples, and fitting a detector on them."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.probe import fit_balanced_head
from ..data.benchmark import Benchmark
from ..data.images import ImageSet
from ..data.listing import LABEL_COLUMNS, check_image_exists, read_image_table
from ..data.sources import open_image_set
from ..detectors.base import Outputs, sample_indices
from ..detectors.gaussian import to_float64
from ..detectors.known_bad import KnownBad
from ..detectors.neighbors import l2_normalize
from ..engine.scoring import Candidate
from ..engine.selection import score_set
from ..engine.views import DataSource, DataSources, iter_outputs
from ..errors import UserError

log = logging.getLogger(__name__)
_MARKS = ("good", "bad")
_MAX_TRAINING_COUNT = 20_000
_C = 0.1  # scikit-learn's C; a few examples cannot select it by cross-validation


def open_examples(entry: Any, cache_directory: Path) -> ImageSet:
    """Return the images of `entry`, which is any set, or a CSV file of marks."""
    path = Path(entry).expanduser() if isinstance(entry, str | Path) else None
    if not (path and path.suffix.lower() == ".csv" and path.is_file()):
        return open_image_set(entry, cache_directory=cache_directory)
    rows = read_image_table(path, ["mark", *LABEL_COLUMNS])
    has_mark_column = re.match(rb".*,mark\b", path.read_bytes())  # in the first line
    if not (has_mark_column or any(row.value.lower() in _MARKS for row in rows)):
        return open_image_set(entry, cache_directory=cache_directory)
    bad_paths = []
    for row in rows:
        origin, mark = f"{path}, line {row.line_number}", row.value.lower()
        if mark and mark not in _MARKS:
            raise UserError(f"{origin}: `mark` must be good, bad or empty, got '{row.value}'.")
        if mark == "bad":
            bad_paths.append(str(path.parent / row.image))
            check_image_exists(bad_paths[-1], origin)
    if not bad_paths:
        raise UserError(f"--ood-train expects images that are marked bad, and {path} has none.")
    if good_count := sum(row.value.lower() == "good" for row in rows):
        log.warning(
            f"The {good_count} images that are marked good are not used, since they have no class. "
            "To learn from them, add them to the known images."
        )
    return ImageSet.from_source(list(dict.fromkeys(bad_paths)))


def remove_examples_from_benchmark(benchmark: Benchmark, examples: ImageSet) -> Benchmark:
    """Return a copy of `benchmark` whose sets hold no copies of `examples`."""
    benchmark, sets = replace(benchmark), benchmark.get_datasets()
    benchmark.set_datasets({name: remove_examples(sets[name], examples, name) for name in sets})
    return benchmark


def remove_examples(images: ImageSet, examples: ImageSet, name: str) -> ImageSet:
    """Return `images`, the set `name`, without the copies of `examples`."""
    example_hashes = set(examples.hash_files())
    is_example = np.array([digest in example_hashes for digest in images.hash_files()])
    if is_example.all():
        raise UserError(f"All {len(images)} {name} images are in --ood-train. Expected others.")
    if is_example.any():
        log.warning(f"Leaving out {is_example.sum()} {name} images that are in --ood-train.")
    return images.select_rows(~is_example)


def add_known_bad_detector(
    candidate: Candidate, sets: DataSources, examples: DataSource
) -> Candidate:
    """Return `candidate` with a detector that is trained on `examples` against `sets["train"]`."""
    train = sets["train"]
    train = train.select_rows(sample_indices(len(train), 0, _MAX_TRAINING_COUNT))
    (known, labels), (bad, _) = _read_outputs(train), _read_outputs(examples)
    features = l2_normalize(torch.cat([known.features, bad.features]))
    labels = torch.cat([labels, torch.full((len(bad),), int(labels.max()) + 1)])
    weight, bias = fit_balanced_head(features, labels.unique(return_inverse=True)[1], _C)
    detector = KnownBad()
    detector.state = {"weight": to_float64(weight), "bias": to_float64(bias)}
    [[scores]] = score_set(sets["val"], [candidate], "scaling")
    detector.match_scale(_read_outputs(sets["val"])[0], torch.from_numpy(scores))
    return replace(candidate, known_bad_detector=detector)


def _read_outputs(source: DataSource) -> tuple[Outputs, Tensor]:
    """Return the clean outputs and the labels of `source`."""
    batches = iter_outputs(source, lambda views: views.clean, "fitting the known-bad examples")
    outputs, labels = zip(*batches, strict=True)
    return Outputs.from_batches(outputs), torch.cat(labels)
