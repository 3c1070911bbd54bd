"""A labeled set of images, and the loader that decodes it into uint8 batches."""

import hashlib
import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from ..errors import UserError, get_first_line
from ..progress import track_progress
from .bit_depth import UINT16, to_8_bits
from .preprocessing import ResizeCrop
from .small_png import fill_from_small_pngs
from .workers import Task, WorkerPool, iter_prefetched

OOD_LABEL = -1
DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
SMALL_SIDE = 64  # in pixels
_SMALL_TASK_SIZE = 256  # the fewest small images that outweigh the cost of a worker's task
_SMALL_FILE_BYTES = 16_000  # holds any PNG of `SMALL_SIDE` that has no metadata
_DIGEST_BYTES = 32
_CPU = torch.device("cpu")
_SOURCE_LOCK = threading.Lock()  # a user's dataset need not be thread-safe

ReadErrors = dict[int, UserError]  # by image index


class MissingImagesError(UserError):
    """A listed image file does not exist."""


@contextmanager
def reject_truncated_images() -> Iterator[None]:
    """Make Pillow raise on a truncated image, which it pads once OpenOOD is imported."""
    previous, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = previous


def load_image(image: Any, resize_crop: ResizeCrop, content: bytes | None = None) -> Image.Image:
    """Standardize a path, encoded bytes, a PIL image, an (H, W[, C]) array or a (C, H, W) tensor.

    `content` saves reading a JPEG file again. A format of more than 8 bits needs the file itself.
    """
    if content and content.startswith(b"\xff\xd8"):
        with suppress(*DECODING_ERRORS):  # the second attempt's error names the file
            return resize_crop.standardize_image(Image.open(io.BytesIO(content)))
    try:
        if isinstance(image, str | Path | bytes):
            with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
                return resize_crop.standardize_image(opened)
        if not isinstance(image, Image.Image):
            image = _convert_array(image, resize_crop)
        return resize_crop.standardize_image(image)
    except DECODING_ERRORS as error:
        raise create_unreadable_error(image, error) from error


def create_unreadable_error(image: Any, error: Exception) -> UserError:
    """Return the error for an `image` whose decoding raised `error`."""
    name = f" {image}" if isinstance(image, str | Path) else ""
    if isinstance(image, bytes) and isinstance(error, Image.UnidentifiedImageError):
        return UserError(f"Cannot read the image: its {len(image):,} bytes are in no known format.")
    is_heic = name.lower().endswith((".heic", ".heif"))
    if is_heic and isinstance(error, Image.UnidentifiedImageError):
        hint = "HEIC files need pillow-heif: pip install pillow-heif."
        return UserError(f"Cannot read the image{name}. {hint}")
    return UserError(f"Cannot read the image{name}: {get_first_line(error)}.")


def _convert_tensor(image: Any) -> Any:
    """Return a (C, H, W) tensor as an (H, W, C) array, and any other `image` unchanged."""
    if not isinstance(image, Tensor):
        return image
    if image.is_floating_point() and image.dtype not in (torch.half, torch.double):
        image = image.float()  # NumPy has no bf16 or fp8
    return (image.movedim(0, -1) if image.ndim == 3 else image).numpy(force=True)


def _convert_array(image: Any, resize_crop: ResizeCrop) -> Image.Image:
    array = np.asarray(_convert_tensor(image))
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(
            f"an array is (H, W) or (H, W, C), and a tensor (C, H, W); got {array.shape}"
        )
    wide_dtypes = ("uint16", "int16", "uint32", "int32") if resize_crop.pixel_range else ("uint16",)
    if array.dtype.name in wide_dtypes:
        array = to_8_bits(array, resize_crop.pixel_range or UINT16)
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise ValueError(
            "pixels must be uint8, uint16, or floats from 0 to 1 that are not normalized; "
            f"got {array.dtype}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Selected rows of `source`, a sequence of paths or of uint8 (H, W[, 3]) arrays."""

    source: Sequence[Any] | np.ndarray
    rows: np.ndarray  # the indices into `source` that belong to the set
    labels: np.ndarray  # one for each row
    official: bool | None = None  # whether a checksum matched, where one is published
    framed: bool = False  # already at the network's size, so not enlarged first (ImageNet-C)
    skipped_file_count: int = 0  # files in its directory that are neither images nor hidden
    hashes: dict[int, bytes] = field(default_factory=dict)  # by row, shared with its subsets
    unchecked: bool = False  # whether the existence of its files is still to be checked
    # A tensor, so that its subsets and a loader's worker processes can share it.
    was_read: Tensor = field(default_factory=lambda: torch.tensor(False))

    @classmethod
    def from_source(
        cls, source: Sequence[Any] | np.ndarray, labels: object = OOD_LABEL
    ) -> ImageSet:
        """Create a set of all the images in `source`."""
        row_labels = np.broadcast_to(np.asarray(labels, np.int64), len(source)).copy()
        return cls(source, np.arange(len(source)), row_labels)

    def __getstate__(self) -> dict[str, object]:
        """Replace a memory-mapped array by its path, so that a spawned worker gets no copy."""
        if isinstance(self.source, np.memmap) and self.source.filename:
            return vars(self) | {"source": self.source.filename}
        return vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        if isinstance(path := state["source"], str | Path):
            state = state | {"source": np.load(path, mmap_mode="r")}
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self.rows)

    def start_reading(self) -> None:
        """Mark the set as read. Raise now for a missing file, instead of hours into the set."""
        if not self.was_read:
            for path in self.source if self.unchecked else ():
                if not os.path.isfile(path):
                    raise MissingImagesError(f"The listed image {path} does not exist.")
            self.was_read.fill_(True)

    def select_rows(self, indices: np.ndarray | slice) -> ImageSet:
        """Return the subset at `indices`."""
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def split(self, size: int) -> list[ImageSet]:
        """Return consecutive subsets of at most `size` images."""
        size = max(1, size)
        return [self.select_rows(slice(start, start + size)) for start in range(0, len(self), size)]

    def sample(self, count: int) -> ImageSet:
        """Return a seeded random subset of at most `count` images."""
        return self.select_rows(np.sort(np.random.RandomState(0).permutation(len(self))[:count]))

    def with_labels(self, labels: np.ndarray | int) -> ImageSet:
        """Return the same images with `labels`."""
        return replace(self, labels=np.broadcast_to(labels, len(self)).astype(np.int64))

    def get_image_name(self, index: int) -> str:
        """Return the path of the image at `index`, or its row in the source."""
        row = int(self.rows[index])
        # Indexing a wrapped dataset may decode an image, so only a list is asked for a path.
        item = self.source[row] if isinstance(self.source, list | tuple) else None
        return str(item) if isinstance(item, str | Path) else f"row {row}"

    def load_image(self, index: int, resize_crop: ResizeCrop) -> Image.Image:
        """Return the standardized image at `index`, before it is resized and cropped."""
        return load_image(self.source[int(self.rows[index])], resize_crop)

    def load_pixels(
        self,
        resize_crop: ResizeCrop,
        pool: WorkerPool | None = None,
        errors: ReadErrors | None = None,
        pin_memory: bool = False,
    ) -> Tensor:
        """Return uint8 (N, 3, H, W). With `errors`, an unreadable image is black and recorded.

        A file is hashed while it is in memory, so `hash_files` does not read it again.
        """
        if pool is None:
            with reject_truncated_images(), WorkerPool() as pool:
                pool.scale_to(0 if self.is_decoded(resize_crop) else len(self))
                return self.load_pixels(resize_crop, pool, errors, pin_memory)
        resize_crop = resize_crop.remove_crop_margin() if self.framed else resize_crop
        size = resize_crop.image_size
        pixels = torch.empty(len(self), size, size, 3, dtype=torch.uint8, pin_memory=pin_memory)
        if isinstance(self.source, np.ndarray) and self.is_decoded(resize_crop):
            pixels.numpy()[:] = self.source[self.rows]
            return pixels.permute(0, 3, 1, 2)
        values = self._run_tasks(pool, partial(_decode_images, resize_crop), pixels.numpy())
        statuses = [status for task_statuses in values for status in task_statuses]
        for index, (row, status) in enumerate(zip(self.rows.tolist(), statuses, strict=True)):
            if isinstance(status, bytes):
                self.hashes[row] = status
            elif status is not None:
                if errors is None:
                    raise status
                errors[index] = status
        return pixels.permute(0, 3, 1, 2)

    def is_decoded(self, resize_crop: ResizeCrop) -> bool:
        """Return whether the source is an array that `resize_crop` leaves unchanged."""
        if not (isinstance(self.source, np.ndarray) and resize_crop.preserves_size):
            return False
        size = resize_crop.image_size
        return self.source.dtype == np.uint8 and self.source.shape[1:] == (size, size, 3)

    def get_byte_counts(self) -> np.ndarray:
        """Return the size of each image's file or array."""
        if isinstance(self.source, np.ndarray):
            return np.full(len(self), self.source[:1].nbytes)
        return np.array([_get_byte_count(self.source[row]) for row in self.rows.tolist()])

    def hash_files(self, pool: WorkerPool | None = None) -> list[bytes]:
        """Return the SHA-256 of each image's bytes, which can change under one name and date."""
        rows = self.rows.tolist()
        unhashed = self.select_rows(np.array([row not in self.hashes for row in rows], bool))
        if pool is None:
            with WorkerPool() as pool:
                pool.scale_to(len(unhashed) // 10)  # hashing costs a fraction of decoding
                return self.hash_files(pool)

        for subset in unhashed.split(_SMALL_TASK_SIZE * max(1, pool.worker_count)):
            digests = np.empty((len(subset), _DIGEST_BYTES), np.uint8)
            subset._run_tasks(pool, _hash_images, digests)
            self.hashes.update(zip(subset.rows.tolist(), map(bytes, digests), strict=True))
        return [self.hashes[row] for row in rows]

    def _run_tasks(self, pool: WorkerPool, function: Any, output: np.ndarray) -> list[Any]:
        """Call `function(items, output rows)` in `pool` for each slice of the set."""

        def create_task(indices: slice) -> Task:
            with _SOURCE_LOCK:
                items = [self.source[row] for row in self.rows[indices].tolist()]
            return partial(function, list(map(_convert_tensor, items)))

        byte_count = output[:1].nbytes
        with _SOURCE_LOCK, suppress(OSError):
            byte_count = max([byte_count, *self.select_rows(slice(1)).get_byte_counts()])
        is_small = byte_count <= _SMALL_FILE_BYTES
        return pool.run_tasks(create_task, output, _SMALL_TASK_SIZE if is_small else 1)


def iter_pixel_batches(
    images: ImageSet,
    resize_crop: ResizeCrop,
    batch_size: int,
    description: str,
    *,
    errors: ReadErrors | None = None,
    worker_count: int | None = None,
    device: torch.device = _CPU,
) -> Iterator[Tensor]:
    """Yield uint8 (batch_size, 3, H, W) batches on `device`, decoded several batches ahead.

    Args:
        images: The images, in the order of the batches.
        resize_crop: The preprocessing.
        batch_size: The image count of every batch but the last.
        description: The label of the progress display.
        errors: If given, an unreadable image is black instead of raising, and its error is added
            under its index in `images` before its batch is yielded.
        worker_count: The number of decoding workers. The default is the core count.
        device: The device to copy each batch to, without blocking the host.
    """

    def load_batch(batch: ImageSet) -> tuple[Tensor, ReadErrors]:
        batch_errors: ReadErrors = {}
        return batch.load_pixels(resize_crop, pool, batch_errors, is_cuda), batch_errors

    is_cuda, start = device.type == "cuda", 0
    with (
        reject_truncated_images(),
        WorkerPool(worker_count) as pool,
        closing(iter_prefetched(load_batch, images.split(batch_size), device)) as batches,
    ):
        pool.scale_to(0 if images.is_decoded(resize_crop) else len(images))
        with track_progress(description, len(images)) as advance:
            for pixels, batch_errors in batches:
                for index, error in batch_errors.items():
                    if errors is None:
                        raise error
                    errors[start + index] = error
                yield pixels.to(device, non_blocking=is_cuda)
                advance(len(pixels))
                start += len(pixels)


def _get_byte_count(item: Any) -> int:
    item = _convert_tensor(item)
    return os.path.getsize(item) if isinstance(item, str | Path) else np.asarray(item).nbytes


def _read_file(item: Any, max_bytes: int = -1) -> bytes:
    """Return no bytes for an array or an unreadable file, for which Pillow gives the error."""
    if isinstance(item, str | Path):
        with suppress(OSError), open(item, "rb", buffering=0) as file:
            return file.read(max_bytes)
    return b""


def _decode_images(
    resize_crop: ResizeCrop, items: list[Any], pixels: np.ndarray
) -> list[bytes | UserError | None]:
    """Fill `pixels`, and return for each item its file's hash, its error, or None for an array."""
    statuses: list[bytes | UserError | None] = [None] * len(items)
    remaining_indices: Sequence[int] = range(len(items))
    if resize_crop.preserves_size and resize_crop.image_size <= SMALL_SIDE:
        contents = [_read_file(item, _SMALL_FILE_BYTES) for item in items]
        contents = [content if len(content) < _SMALL_FILE_BYTES else b"" for content in contents]
        statuses = [hashlib.sha256(content).digest() for content in contents]
        remaining_indices = fill_from_small_pngs(pixels, contents)
    with reject_truncated_images():
        for index in remaining_indices:
            content = _read_file(items[index])
            statuses[index] = hashlib.sha256(content).digest() if content else None
            try:
                image = load_image(items[index], resize_crop, content)
                pixels[index] = resize_crop.resize_and_crop(image)
            except UserError as error:
                pixels[index], statuses[index] = 0, error
    return statuses


def _hash_images(items: list[Any], digests: np.ndarray) -> None:
    for item, digest in zip(items, digests, strict=True):
        if isinstance(item, str | Path):
            with open(item, "rb", buffering=0) as file:
                content = file.read()
        else:
            array = np.asarray(item)
            content = repr(array.shape).encode() + array.tobytes()
        digest.data[:] = hashlib.sha256(content).digest()
