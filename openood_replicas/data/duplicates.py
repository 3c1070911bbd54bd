"""Duplicate detection: exact copies between sets, and groups of exact and near duplicates."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .images import ImageSet, iter_pixel_batches
from .preprocessing import ResizeCrop

_MIN_FREQUENT_FRACTION = 0.005
_MAX_FREQUENT_IMAGES = 3

_CANDIDATE_COUNT = 24  # nearest images by features, of which up to half can be duplicates
_WHITENING_SHRINKAGE = 0.5  # relative to the mean eigenvalue
_MAX_WHITENING_ROWS = 2000
_THUMBNAIL_SIZE, _PATCH_SIZE = 32, 14
_PATCH_FRACTION = 0.625  # of the image's side, so that a patch excludes borders and corners
_SCALES = (0.82, 0.88, 0.94, 1.0)
_ANGLES = np.radians(np.arange(-12, 13, 4))
_OFFSETS = np.arange(-3, 4) * 2 / _THUMBNAIL_SIZE  # whole pixels, in `affine_grid` coordinates
_MAX_DISTANCE_RATIO, _STRICT_DISTANCE_RATIO = 0.45, 0.25  # see scripts/experiments/duplicates.py
_DISTANCE_FLOOR = 0.01  # keeps rounding errors from deciding among identical patches


class FeatureSet(Protocol):
    """Stored outputs. `rows` are the indices of the set's samples in each of `arrays`."""

    @property
    def arrays(self) -> Mapping[str, Any]: ...

    @property
    def rows(self) -> np.ndarray: ...

    def get_image_name(self, index: int) -> str: ...


@dataclass(frozen=True)
class Overlap:
    """`count` samples of the set `second_name`, such as `example_name`, are in `first_name`.

    `first_indices` and `second_indices` locate the shared samples in each set.
    """

    first_name: str
    second_name: str
    count: int
    example_name: str
    first_indices: np.ndarray = field(compare=False, repr=False)
    second_indices: np.ndarray = field(compare=False, repr=False)

    def __str__(self) -> str:
        return (
            f"{self.count} images of {self.second_name} are also in {self.first_name}, "
            f"such as {self.example_name}."
        )


def find_overlaps(sets: Mapping[str, ImageSet | FeatureSet]) -> list[Overlap]:
    """Return an `Overlap` for each pair of `sets` with identical files or feature rows.

    Pairs are in the order of `sets`. Two OOD test sets (`near/*`, `far/*`) may share samples.
    Content that is frequent in the first set of a pair is ignored: see `get_infrequent_hashes`.
    """
    hashes = _hash_sets({name: samples for name, samples in sets.items() if len(samples.rows)})
    infrequent_hashes = {name: get_infrequent_hashes(values) for name, values in hashes.items()}
    overlaps = []
    for first_name, second_name in combinations(hashes, 2):
        if all(name.startswith(("near/", "far/")) for name in (first_name, second_name)):
            continue
        shared_hashes = np.intersect1d(infrequent_hashes[first_name], hashes[second_name])
        if len(shared_hashes):
            first_indices = np.flatnonzero(np.isin(hashes[first_name], shared_hashes))
            second_indices = np.flatnonzero(np.isin(hashes[second_name], shared_hashes))
            count = len(second_indices)
            example_name = sets[second_name].get_image_name(int(second_indices[0]))
            overlaps.append(
                Overlap(first_name, second_name, count, example_name, first_indices, second_indices)
            )
    return overlaps


def get_infrequent_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the distinct values of `hashes`, without the frequent ones.

    A frequent image, such as a blank tile, also recurs in new data, so it is not leakage. It makes
    up at least 0.5% of the set, with at least three times the copies of the fourth most common
    image. A set in which many images are stored repeatedly therefore has no frequent image.
    """
    values, counts = np.unique(hashes, return_counts=True)
    ordinary_count = int(np.sort(counts)[-_MAX_FREQUENT_IMAGES - 1 :][0])
    return values[counts < max(3 * ordinary_count, _MIN_FREQUENT_FRACTION * len(hashes))]


def _hash_sets(sets: Mapping[str, ImageSet | FeatureSet]) -> dict[str, np.ndarray]:
    """Return an int64 content hash for each sample. A file of a unique size is not read."""
    hashes, sizes = {}, {}
    for name, samples in sets.items():
        if isinstance(samples, ImageSet):
            sizes[name] = samples.get_byte_counts()
        else:
            hashes[name] = _hash_feature_rows(samples)
    distinct_sizes, counts = np.unique(np.concatenate([[], *sizes.values()]), return_counts=True)
    for name, samples in sets.items():
        if isinstance(samples, ImageSet):
            row_mask = np.isin(sizes[name], distinct_sizes[counts > 1])
            hashes[name] = sizes[name].astype(np.int64)
            hashes[name][row_mask] = _truncate_digests(samples.select_rows(row_mask).hash_files())
    return {name: hashes[name] for name in sets}


def _hash_feature_rows(samples: FeatureSet) -> np.ndarray:
    array = np.asarray(samples.arrays["features" if "features" in samples.arrays else "logits"])
    with np.errstate(over="ignore"):
        rows = (np.ascontiguousarray(array[row], np.float32) for row in samples.rows)
        return _truncate_digests(hashlib.sha256(row.data).digest() for row in rows)


def _truncate_digests(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<i8")


def hash_pixels(pixels: Tensor) -> np.ndarray:
    """Return an int64 hash (N,) of each image in uint8 `pixels` (N, 3, H, W)."""
    images = pixels.cpu().numpy()
    return _truncate_digests(hashlib.sha256(image.tobytes()).digest() for image in images)


def compute_fingerprints(
    images: ImageSet, resize_crop: ResizeCrop, worker_count: int | None = None
) -> tuple[np.ndarray, Tensor]:
    """Return an int64 hash (N,) and a uint8 grayscale thumbnail (N, 32, 32) of each image.

    Both describe the network's input pixels, so they do not depend on the file format.
    """
    hashes, thumbnails = [], []
    batch_size = max(1, 2**22 // resize_crop.image_size**2)
    for pixels in iter_pixel_batches(
        images, resize_crop, batch_size, "finding duplicates", worker_count=worker_count
    ):
        hashes.append(hash_pixels(pixels))
        resized = F.interpolate(pixels, _THUMBNAIL_SIZE, mode="bilinear", antialias=True)
        thumbnails.append(resized.float().mean(1).round().byte())
    return np.concatenate(hashes), torch.cat(thumbnails)


def group_duplicates(
    hashes: np.ndarray, thumbnails: Tensor, features: Tensor | None, strict: bool = False
) -> np.ndarray:
    """Return a group index (N,) that exact and near duplicates share.

    Args:
        hashes: (N,), from `compute_fingerprints`. Each copy of a frequent image is its own group.
        thumbnails: (N, 32, 32), from `compute_fingerprints`.
        features: (N, D), from the network. With None, only exact copies are grouped.
        strict: For groups that are shown to the user: require a closer match, and group the copies
            of a frequent image too. In a split, a false match costs less than a missed copy.
    """
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    _, rows, hash_indices = np.unique(hashes, return_index=True, return_inverse=True)
    pairs = np.empty((0, 2), np.int64)
    if features is not None and len(rows) > 1:
        ratio = _STRICT_DISTANCE_RATIO if strict else _MAX_DISTANCE_RATIO
        pairs = _find_near_duplicates(thumbnails[rows.tolist()], features[rows.tolist()], ratio)
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(hashes), len(hashes)))
    groups = connected_components(graph, directed=False)[1][hash_indices]
    if strict:
        return groups
    is_frequent = ~np.isin(hashes, get_infrequent_hashes(hashes))
    groups[is_frequent] = len(hashes) + np.arange(is_frequent.sum())
    return groups


def select_distinct_rows(duplicate_groups: np.ndarray) -> np.ndarray:
    """Return the sorted indices of one seeded random image from each duplicate group."""
    order = np.random.RandomState(0).permutation(len(duplicate_groups))
    return np.sort(order[np.unique(duplicate_groups[order], return_index=True)[1]])


def _find_near_duplicates(thumbnails: Tensor, features: Tensor, max_ratio: float) -> np.ndarray:
    """Return the (P, 2) row pairs of near duplicates.

    Features only propose candidates: distinct tissue tiles are as close in feature space as a
    tile and its rotated copy. A candidate is a duplicate if, at its best alignment, its pixels
    match far better than those of the median candidate. The threshold is relative so that images
    with a common layout, such as radiographs, are not all duplicates.
    """
    device, candidate_count = features.device, min(_CANDIDATE_COUNT, len(features) - 1)
    features, thumbnails = _whiten_features(features).to(device), thumbnails.to(device)
    alignment_grid = _create_patch_grid(product(_SCALES, _ANGLES, _OFFSETS, _OFFSETS)).to(device)
    center_grid = _create_patch_grid([(1, 0, 0, 0)]).to(device)
    pairs = []
    for rows in torch.arange(len(features), device=device).split(16):
        similarities = (features[rows] @ features.T).scatter_(1, rows[:, None], -torch.inf)
        candidates = similarities.topk(candidate_count).indices
        centers = _sample_patches(thumbnails[candidates.flatten()], center_grid)
        centers = torch.cat([centers, centers.flip(3)], 1)
        centers = torch.cat([centers.rot90(turns, (2, 3)) for turns in range(4)], 1)
        aligned = _sample_patches(thumbnails[rows], alignment_grid).flatten(2)
        correlations = centers.reshape(len(rows), -1, _PATCH_SIZE**2) @ aligned.mT
        distances = 1 + _DISTANCE_FLOOR - correlations.view(*candidates.shape, -1).amax(2)
        is_duplicate = distances < max_ratio * distances.median(1, keepdim=True).values
        pairs.append(
            torch.stack([rows[:, None].expand_as(candidates), candidates], 2)[is_duplicate]
        )
    return torch.cat(pairs).cpu().numpy()


def _whiten_features(features: Tensor) -> Tensor:
    """Return unit vectors in which the directions that many images share carry less weight."""
    centered = features.float().cpu() - features.float().mean(0).cpu()
    sample = centered[:: 1 + len(centered) // _MAX_WHITENING_ROWS]
    _, singular_values, directions = torch.linalg.svd(sample, full_matrices=False)
    variances = singular_values.square()
    variances += _WHITENING_SHRINKAGE * variances.sum() / features.shape[1] + 1e-30
    return F.normalize(centered @ directions.T / variances.sqrt(), dim=1)


def _create_patch_grid(alignments: Iterable[tuple[float, float, float, float]]) -> Tensor:
    """Return the `grid_sample` grid that stacks one patch for each (scale, angle, x, y)."""
    matrices = []
    for scale, angle, x, y in alignments:
        cosine, sine = _PATCH_FRACTION * scale * np.array([np.cos(angle), np.sin(angle)])
        matrices.append([[cosine, -sine, x], [sine, cosine, y]])
    size = [len(matrices), 1, _PATCH_SIZE, _PATCH_SIZE]
    grid = F.affine_grid(torch.tensor(matrices, dtype=torch.float32), size, align_corners=False)
    return grid.flatten(0, 1)[None]


def _sample_patches(thumbnails: Tensor, grid: Tensor) -> Tensor:
    """Return high-pass filtered patches (N, alignments, 14, 14) with mean 0 and norm 1."""
    values = thumbnails[None].float()
    values = values - F.avg_pool2d(values, 5, stride=1, padding=2, count_include_pad=False)
    patches = F.grid_sample(values, grid, align_corners=False)
    patches = patches.view(len(thumbnails), -1, _PATCH_SIZE**2)
    patches = F.normalize(patches - patches.mean(2, keepdim=True), dim=2, eps=1e-3)
    return patches.unflatten(2, (_PATCH_SIZE, _PATCH_SIZE))
