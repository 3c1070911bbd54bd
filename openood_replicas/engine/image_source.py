"""A `DataSource` of images, which computes only the outputs that the feature store lacks."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backbones.int8 import Int8Network, Store, check_int8_available
from ..backbones.model import Model
from ..backbones.torch_backbone import TorchBackbone
from ..data.images import SMALL_SIDE, ImageSet, reject_truncated_images
from ..data.workers import WorkerPool, iter_prefetched
from ..detectors.base import Outputs, sample_indices
from ..device import BackgroundWriter, copy_to_device, get_default_batch_size
from ..errors import UserError
from ..networks.frozen import FrozenClassifier
from ..progress import track_progress
from ..replicas.recipe import StepRecipe, load_recipes
from ..replicas.sampler import Sampler
from .cache import ROW_KEY_BYTES, Cache, RowTable, StoredRows, hash_json
from .distributed import get_rank_and_world_size, map_distributed
from .views import Backbone, BatchFunction, DataSources, Views

_CPU_BATCH_BYTES = 20_000_000  # of pixels; as floats, and while augmented, they take ten times that
_SMALL_SET_BYTES = 256_000_000  # of pixels, which a set that is read again keeps as uint8
_INT8_CALIBRATION_SIZE = 64
_MIN_SHARD_ROWS, _MAX_SHARD_ROWS = 64, 32_768  # for one rank, in one gather


class _View(NamedTuple):
    """What a table holds: "pixels", or the outputs for "clean", "rotated" or "replica"."""

    name: str
    sampler: Sampler | None = None
    replica_index: int = 0
    is_extra: bool = False  # whether the extra backbone computes it


_PIXELS, _CLEAN, _ROTATED = _View("pixels"), _View("clean"), _View("rotated")
_EXTRA = _View("clean", is_extra=True)


@dataclass(frozen=True)
class RunContext:
    """The resources that all the sets of one run share."""

    model: Model
    device: torch.device
    pool: WorkerPool
    persistent_cache: Cache | None  # its rows are keyed by file content
    temporary_cache: Cache  # lasts for the run; its rows are keyed by set name and row number


@dataclass(frozen=True)
class ImageSource:
    """A `DataSource` over `images`. Only if `is_read_again` does it use the temporary cache."""

    name: str
    images: ImageSet
    backbone: Backbone
    context: RunContext
    is_read_again: bool
    extra: ImageSource | None = None  # the same images, under the extra backbone

    def __len__(self) -> int:
        return len(self.images)

    def select_rows(self, rows: np.ndarray) -> ImageSource:
        images = self.images.select_rows(rows)
        extra = replace(self.extra, images=images) if self.extra else None
        return replace(self, images=images, extra=extra)

    def get_image_name(self, index: int) -> str:
        return self.images.get_image_name(index)

    def map_batches(self, function: BatchFunction, description: str) -> Iterator[list[Tensor]]:
        self.images.start_reading()
        context, world_size = self.context, get_rank_and_world_size()[1]
        rows_per_rank = max(_MIN_SHARD_ROWS, math.ceil(len(self) / world_size))
        batch_size = min(self._get_batch_size(), rows_per_rank)

        def process_shard(subsets: Sequence[ImageSet]) -> Iterator[list[Tensor]]:
            with closing(iter_prefetched(scan.prefetch_batch, subsets, context.device)) as batches:
                try:
                    for batch in batches:
                        yield function(batch)
                        advance(len(batch.images) * world_size)
                except Exception:  # a detector may have failed on a NaN that is not reported yet
                    self._check_outputs()
                    raise
            self._check_outputs()

        with reject_truncated_images():  # the threads' own blocks would undo each other
            if not self.images.is_decoded(context.model.resize_crop):
                context.pool.scale_to(len(self) // world_size)
            with BackgroundWriter() as writer, track_progress(description, len(self)) as advance:
                scan, subsets = _Scan(self, writer), self.images.split(batch_size)
                shard_size = _MAX_SHARD_ROWS // batch_size
                yield from map_distributed(process_shard, subsets, shard_size, context.device)

    def _get_batch_size(self) -> int:
        size, device = self.context.model.resize_crop.image_size, self.context.device
        if device.type == "cpu":
            large_batch_size = max(1, min(256, _CPU_BATCH_BYTES // (3 * size**2)))
            return 512 if size <= SMALL_SIDE else large_batch_size
        batch_size = get_default_batch_size(device, size, size)
        forward_size = min(batch_size, getattr(self.backbone, "max_batch_size", None) or batch_size)
        return batch_size - batch_size % forward_size  # so only the set's last pass is padded

    def _check_outputs(self) -> None:
        if isinstance(self.backbone, TorchBackbone):
            self.backbone.check_outputs()
        if self.extra:
            self.extra._check_outputs()


class _Scan:
    """The state of one `map_batches` call. It predicts a batch's views from the earlier ones'."""

    def __init__(self, source: ImageSource, writer: BackgroundWriter) -> None:
        self.source, self.context, self.writer = source, source.context, writer
        self.requested_views: list[_View] = []
        self._network_key = source.backbone.key if self.context.persistent_cache else None
        self._tables: dict[_View, RowTable | None] = {}
        self._lock = threading.Lock()
        self._extra_scan = _Scan(source.extra, writer) if source.extra else None

    def get_scan(self, view: _View) -> _Scan:
        """Return the scan whose network computes `view`."""
        return self._extra_scan if view.is_extra and self._extra_scan else self

    def prefetch_batch(self, images: ImageSet) -> _Batch:
        batch = _Batch(self, images)
        batch.prefetch_views(self.requested_views[:] or [_CLEAN])
        return batch

    def get_table(self, view: _View) -> RowTable | None:
        """Return the table of `view`, or None if it is not stored.

        It is indexed once in a scan, so no result depends on how far the writer has come.
        """
        with self._lock:
            if view not in self._tables:
                self._tables[view] = self.get_scan(view)._open_table(view)
            return self._tables[view]

    def _open_table(self, view: _View) -> RowTable | None:
        source, context, model = self.source, self.context, self.context.model
        size, is_temporary = model.resize_crop.image_size, source.is_read_again
        key: list[Any] = [view.name, source.images.framed, asdict(model.resize_crop)]
        if view == _PIXELS:
            if source.images.is_decoded(model.resize_crop):
                return None
            is_persistent = size <= SMALL_SIDE
            is_temporary &= 3 * size**2 * len(source) <= _SMALL_SET_BYTES
        else:
            is_persistent = self._network_key is not None
            key += [self._network_key or id(source.backbone), asdict(model.normalization)]
        if sampler := view.sampler:
            has_steps = isinstance(sampler.recipe, StepRecipe)
            is_persistent &= has_steps
            recipe = sampler.recipe.to_dict()["steps"] if has_steps else hash(sampler.recipe)
            key += [
                recipe,
                type(sampler).__name__,
                sampler.sampling,
                sampler.seed,
                view.replica_index,
            ]
        if is_persistent and context.persistent_cache:
            return context.persistent_cache.get_table(hash_json(key))
        if is_temporary:
            return context.temporary_cache.get_table(hash_json(key, source.name))
        return None

    @cached_property
    def probe_parameters(self) -> list[Tensor]:
        """The [weight, bias] of a linear probe, whose logits are not stored; otherwise empty."""
        network = self.context.model.network
        if not isinstance(network, FrozenClassifier):
            return []
        parameters = network.fc.weight, network.fc.bias
        return [copy_to_device(t.detach().float(), self.context.device) for t in parameters]


class _Batch(Views):
    """The views of one batch. A row is decoded and computed only where the store lacks it."""

    replicas_per_call = 1

    def __init__(self, scan: _Scan, images: ImageSet) -> None:
        self.scan, self.images, self.context = scan, images, scan.context
        self.backbone, self.normalization = scan.source.backbone, scan.context.model.normalization
        self.labels = torch.from_numpy(images.labels)
        self._prefetched: dict[_View, StoredRows] = {}
        self._is_decoded = np.zeros(len(images), bool)
        self._subsets: dict[bytes, Views] = {}

    def prefetch_views(self, views: Sequence[_View]) -> None:
        """Read the stored rows of `views`, and decode the others. It runs in a worker thread."""
        self._prefetched = {
            view: self._read_rows(view, self.images) for view in {*views} - {_PIXELS}
        }
        is_missing = np.full(len(self.images), _PIXELS in views)
        for stored in self._prefetched.values():
            is_missing |= ~stored.is_stored
        if is_missing.any():
            self._decode_rows(is_missing)
            if self.context.device.type == "cpu" and any(type(x.sampler) is Sampler for x in views):
                _ = self._get_subset(is_missing).content_hashes

    @property
    def pixels(self) -> Tensor:  # type: ignore[override]
        self._record_request(_PIXELS)
        return self._get_subset(np.ones(len(self.images), bool)).pixels

    @cached_property
    def clean(self) -> Outputs:
        return self._get_outputs(_CLEAN)

    def get_extra_outputs(self) -> Outputs:
        return self._extra_outputs

    @cached_property
    def _extra_outputs(self) -> Outputs:
        return self._get_outputs(_EXTRA)

    def get_rotated_outputs(self) -> Outputs:
        return self._get_outputs(_ROTATED)

    def get_replica_outputs(self, sampler: Sampler, indices: Sequence[int]) -> Outputs:
        [index] = indices
        if sampler.is_clean(index):
            return super().get_replica_outputs(sampler, indices)
        return self._get_outputs(_View("replica", sampler, index))

    def get_head_weight(self) -> list[Tensor]:
        head: Any = self.context.model.info.head
        return [head.weight.to(self.context.device, copy=True)] if head else []

    def _record_request(self, view: _View) -> None:
        if view not in self.scan.requested_views:
            self.scan.requested_views.append(view)

    def _get_outputs(self, view: _View) -> Outputs:
        self._record_request(view)
        stored = self._prefetched.pop(view) if view in self._prefetched else None
        is_stored, columns = stored or self._read_rows(view, self.images)
        columns = [copy_to_device(column, self.context.device) for column in columns]
        scan = self.scan.get_scan(view)
        backbone = scan.source.backbone if view.is_extra else self.backbone
        normalization, probe_parameters = scan.context.model.normalization, scan.probe_parameters
        if not is_stored.all():
            subset = self._get_subset(~is_stored)
            inputs = subset.get_pixels(view.sampler, [view.replica_index])
            if getattr(backbone, "normalization", None) != normalization:
                inputs = normalization(inputs)
            outputs = backbone(inputs.rot90(1, (2, 3)) if view == _ROTATED else inputs)
            computed = outputs.tensors[1:] if probe_parameters else outputs.tensors
            self._write_rows(view, self.images.select_rows(~is_stored), computed)
            columns = _merge_rows(is_stored, columns, computed)
        if probe_parameters:
            columns = [torch.nn.functional.linear(columns[0], *probe_parameters), *columns]
        return Outputs.from_tensors(columns)

    def _get_subset(self, row_mask: np.ndarray) -> Views:
        """Return plain views of the rows in `row_mask`, whose pixels are on the device."""
        if (key := row_mask.tobytes()) not in self._subsets:
            if not self._is_decoded[row_mask].all():
                self._decode_rows(row_mask | self._is_decoded)
            pixels, is_selected = self._host_pixels, row_mask[self._is_decoded]
            pixels = pixels if is_selected.all() else pixels[torch.from_numpy(is_selected)]
            pixels = copy_to_device(pixels, self.context.device).permute(0, 3, 1, 2)
            self._subsets[key] = Views(self.backbone, self.normalization, pixels)
        return self._subsets[key]

    def _decode_rows(self, row_mask: np.ndarray) -> None:
        context, images = self.context, self.images.select_rows(row_mask)
        resize_crop, is_cuda = context.model.resize_crop, context.device.type == "cuda"
        is_stored, columns = self._read_rows(_PIXELS, images)
        if not is_stored.all():
            missing_images = images.select_rows(~is_stored)
            pixels = missing_images.load_pixels(resize_crop, context.pool, pin_memory=is_cuda)
            decoded = [pixels.permute(0, 2, 3, 1).flatten(1)]
            self._write_rows(_PIXELS, missing_images, decoded)
            columns = _merge_rows(is_stored, columns, decoded)
        size = math.isqrt(columns[0].shape[1] // 3)  # a framed set may have a size of its own
        self._host_pixels, self._is_decoded = columns[0].view(-1, size, size, 3), row_mask

    def _read_rows(self, view: _View, images: ImageSet) -> StoredRows:
        if not (table := self.scan.get_table(view)):  # an empty table saves the hashing too
            return StoredRows(np.zeros(len(images), bool), [])
        return table.read_rows(self._get_row_keys(view, table, images))

    def _write_rows(self, view: _View, images: ImageSet, columns: list[Tensor]) -> None:
        table = self.scan.get_table(view)
        if table is not None and table.cache.is_writable:
            keys = self._get_row_keys(view, table, images)
            self.scan.writer.submit_write(partial(table.write_rows, keys), columns)

    def _get_row_keys(self, view: _View, table: RowTable, images: ImageSet) -> list[bytes]:
        context = self.scan.get_scan(view).context
        if table.cache is context.temporary_cache:
            return [row.to_bytes(ROW_KEY_BYTES) for row in images.rows.tolist()]
        return [digest[:ROW_KEY_BYTES] for digest in images.hash_files(self.context.pool)]


def _merge_rows(
    is_stored: np.ndarray, stored: list[Tensor], computed: list[Tensor]
) -> list[Tensor]:
    """Interleave the rows of `stored` and `computed`, as `is_stored` orders them."""
    if not is_stored.any():
        return computed
    order = torch.from_numpy((~is_stored).argsort(kind="stable").argsort())
    order = copy_to_device(order, computed[0].device)
    return [torch.cat(pair)[order] for pair in zip(stored, computed, strict=True)]


def create_int8_backbone(
    reference: TorchBackbone, sets: DataSources, recipe: Any, store: Store | None = None
) -> Int8Network:
    """Calibrate int8 on training or validation images, and one replica of each if `recipe` is set.

    The recipe is the network's and the seed is fixed, so a run's flags do not change the backbone.
    """
    check_int8_available(reference.device)
    source = next((sets[name] for name in ("train", "val") if name in sets), None)
    if source is None:
        raise UserError(
            "Precision int8 is calibrated on ID training or validation images, and there are none. "
            "Add --id-train or --id-val, or call `setup` with a training loader."
        )
    samplers = [None, Sampler(load_recipes(recipe)[0])] if recipe else [None]

    def get_inputs(views: Views) -> list[Tensor]:
        return [torch.stack([views.get_inputs(sampler) for sampler in samplers], 1).flatten(0, 1)]

    subset = source.select_rows(sample_indices(len(source), 0, _INT8_CALIBRATION_SIZE))
    batches = subset.map_batches(get_inputs, "calibrating int8")
    return Int8Network.from_calibration_inputs(
        reference, torch.cat([batch for [batch] in batches]), store
    )
