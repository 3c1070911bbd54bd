"""The self-contained HTML page of a scored batch, with the lowest scores first."""

import base64
import hashlib
import os
from collections import Counter
from contextlib import suppress
from importlib.resources import files
from typing import Any

from ..data.preprocessing import ResizeCrop
from ..data.splits import get_common_directory, get_image_names
from ..errors import UserError
from ..progress import track_progress
from .batch import ScoredBatch
from .detector import CalibratedDetector
from .reference_images import THUMBNAIL_SIZE, encode_thumbnail

MAX_THUMBNAIL_COUNT = 2000
_LARGE_THUMBNAIL_COUNT, _LARGE_THUMBNAIL_SIZE = 100, 448  # the first ones, to enlarge


def render_page(detector: CalibratedDetector, batch: ScoredBatch, pictures: bool = True) -> bytes:
    """Return the page. Its script renders the embedded JSON rows incrementally."""
    import jinja2  # slow to import

    reference_images = detector.reference_images if pictures else None
    order = sorted(batch.verdicts, key=lambda index: batch.verdicts[index].score)
    thumbnails = {}
    if pictures:
        indices = _select_thumbnail_indices(batch, order)
        thumbnails = _encode_thumbnails(batch, indices, detector.scorer.model.resize_crop)
    names = get_image_names(batch.images)
    has_paths = isinstance(source := batch.images.source, list) and all(
        isinstance(item, str) for item in source
    )
    directory = ""
    if has_paths:
        names = list(map(os.path.abspath, names))
        directory = get_common_directory(names)
    class_indices = {label: index for index, label in enumerate(detector.classes)}
    rows: list[list[Any]] = []
    references = {}
    for index in order:
        verdict = batch.verdicts[index]
        row = [
            names[index].removeprefix(directory),
            class_indices[verdict.label],
            float(f"{verdict.p_value:.3g}"),
            int(verdict.is_ood),
            batch.neighbors[index] if reference_images else [],
        ]
        rows.append([*row, thumbnails[index]] if index in thumbnails else row)
    if reference_images:
        for index in {index for neighbors in batch.neighbors.values() for index in neighbors}:
            jpeg = base64.b64encode(reference_images.get_jpeg(index)).decode()
            label = int(reference_images.labels[index])
            references[index] = [reference_images.names[index], label, jpeg]
    data = {
        "classes": [str(label) for label in detector.classes],
        "rows": rows,
        "errors": [[names[index], str(error)] for index, error in batch.errors.items()],
        "references": references,
        "pictures": pictures,
        "directory": directory,
        "hasPaths": has_paths,
        "storageKey": hashlib.sha256(ascii([directory, rows]).encode()).hexdigest(),
    }
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        detector=detector,
        batch=batch,
        directory=directory,
        data=data,
        thumbnail_count=len(thumbnails),
    )
    return page.encode(errors="replace")


def _select_thumbnail_indices(batch: ScoredBatch, order: list[int]) -> list[int]:
    """Return the first images of `order`, and the first ones of each class and verdict filter."""
    filters = [(batch.verdicts[index].label, batch.verdicts[index].is_ood) for index in order]
    filter_count, counts, priorities = len(set(filters)), Counter[object](), []
    for rank, key in enumerate(filters):
        priorities.append(min(rank, counts[key] * filter_count))
        counts[key] += 1
    return [index for _, index in sorted(zip(priorities, order, strict=True))[:MAX_THUMBNAIL_COUNT]]


def _encode_thumbnails(
    batch: ScoredBatch, indices: list[int], resize_crop: ResizeCrop
) -> dict[int, str]:
    thumbnails = {}
    with track_progress("thumbnails", len(indices)) as advance:
        for rank, index in enumerate(indices):
            size = _LARGE_THUMBNAIL_SIZE if rank < _LARGE_THUMBNAIL_COUNT else THUMBNAIL_SIZE
            with suppress(UserError):  # A file that was deleted after scoring keeps its verdict.
                jpeg = encode_thumbnail(batch.images.load_image(index, resize_crop), size)
                thumbnails[index] = base64.b64encode(jpeg).decode()
            advance(1)
    return thumbnails
