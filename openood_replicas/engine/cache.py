"""An LRU disk cache of tensors, and the feature store that keeps them by row."""

import errno
import hashlib
import json
import logging
import math
import os
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..errors import UserError
from ..files import write_bytes

# Increment it with any change to a key's value: draws, steps, decoding, networks or extractor.
FORMAT_VERSION = 2
DEFAULT_LIMIT_GB = 50
ROW_KEY_BYTES = 16
_RESERVED_BYTES = 10**9  # left free on the disk, so that results can still be saved
_HASH_PATTERN = "[0-9a-f]" * 64
_FILE_PATTERNS = (
    f"features/{_HASH_PATTERN}.safetensors",
    f"features/{_HASH_PATTERN}/*.safetensors",
    f"features/{_HASH_PATTERN}/.*.partial",
    "features/.*.partial",
    "arrays/*s-????????-*.npy",
    "arrays/.*.partial",
)
_READ_ERRORS = (OSError, LookupError, TypeError, ValueError, RuntimeError)
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by element size


def hash_json(*parts: Any) -> str:
    """Return the SHA-256 of `parts` as JSON, in hexadecimal."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def compute_checksum(tensors: Sequence[Tensor], key: str) -> int:
    """Return the CRC-32 of `key` and of the shapes, dtypes and values of `tensors`."""
    crc = zlib.crc32(f"{key}{[(t.shape, t.dtype) for t in tensors]}".encode())
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def compress_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` in 16 bits if that is lossless, as for features computed in 16 bits."""
    if tensor.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            if (narrow := tensor.to(dtype)).float().equal(tensor):
                return narrow
    return tensor


def get_cache_limit_bytes() -> int:
    """Return the size limit, from OPENOOD_REPLICAS_CACHE_GB."""
    value = os.environ.get("OPENOOD_REPLICAS_CACHE_GB", DEFAULT_LIMIT_GB)
    try:
        return int(1e9 * float(value))
    except (ValueError, OverflowError) as error:
        message = f"OPENOOD_REPLICAS_CACHE_GB must be a number of gigabytes, got {value!r}."
        raise UserError(message) from error


class Cache:
    """LRU disk cache of tensors. Writes do not evict entries accessed after `start_time`."""

    def __init__(self, directory: Path, start_time: float | None = None) -> None:
        self.directory, self.start_time = directory, start_time or time.time()
        self.is_writable = True
        self.free_bytes = get_cache_limit_bytes() - self.get_size()
        self._tables: dict[str, RowTable] = {}

    def get(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return the CPU tensors under `key`. A missing or damaged entry is computed and stored."""
        path = self._get_path(key).with_suffix(".safetensors")
        with suppress(*_READ_ERRORS, safetensors.SafetensorError):
            entry = safetensors.torch.load(path.read_bytes())
            tensors = [entry[str(index)] for index in range(len(entry) - 1)]
            if entry["crc"].item() == compute_checksum(tensors, key):
                _mark_accessed(path)
                return tensors
        tensors = compute()
        entry = {str(index): tensor.contiguous() for index, tensor in enumerate(tensors)}
        self.write_file(path, entry | {"crc": torch.tensor(compute_checksum(tensors, key))})
        return tensors

    def get_table(self, key: str) -> RowTable:
        """Return the table under `key`, with all the rows that have been written so far."""
        table = self._tables.setdefault(key, RowTable(self, self._get_path(key)))
        table.update_index()
        return table

    def _get_path(self, key: str) -> Path:
        return self.directory / "features" / hash_json(FORMAT_VERSION, key)

    def write_file(self, path: Path, entry: dict[str, Tensor]) -> None:
        """Write `entry` atomically. A full cache or disk disables writing instead of raising."""
        if not self.is_writable:
            return
        content = safetensors.torch.save(entry)
        if self.free_bytes < len(content):
            self.prune(0.9 * get_cache_limit_bytes() - len(content), self.start_time)
        if self.free_bytes < len(content):
            self.is_writable = False  # so the next run hits on a contiguous prefix of its sets
            return
        self.free_bytes -= len(content)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self.directory)
            if disk.free - len(content) < min(_RESERVED_BYTES, disk.total // 20):
                raise OSError(errno.ENOSPC, "its disk is nearly full")
            write_bytes(path, content, durable=False)
            _mark_accessed(path)
        except OSError as error:
            self.is_writable = False
            message = f"Continuing without writing to the cache {self.directory}: {error.strerror}."
            logging.getLogger(__name__).warning(message)

    def list_files(self) -> dict[Path, os.stat_result]:
        """Return the files that this package wrote. The directory may also hold others."""
        files = {}
        for pattern in _FILE_PATTERNS:
            for path in self.directory.glob(pattern):
                with suppress(FileNotFoundError):  # another job removed it
                    files[path] = path.stat()
        return files

    def get_size(self) -> int:
        """Return the total size of the entries in bytes."""
        return sum(status.st_size for status in self.list_files().values())

    def prune(self, limit_bytes: float, accessed_before: float = math.inf) -> None:
        """Remove the least recently used entries until at most `limit_bytes` remain."""
        files = self.list_files()
        size = sum(status.st_size for status in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime):
            if size <= limit_bytes or files[path].st_mtime >= accessed_before:
                break
            with suppress(OSError):
                path.unlink()
                size -= files[path].st_size
                if path.parent.match(_HASH_PATTERN):
                    path.parent.rmdir()  # succeeds after a table's last shard
        self.free_bytes = get_cache_limit_bytes() - size


def _mark_accessed(path: Path) -> None:
    with suppress(OSError):  # with the local clock, since a file server's may differ
        os.utime(path, (time.time(), time.time()))


class StoredRows(NamedTuple):
    """The result of a lookup. `columns` hold only the rows for which `is_stored` is true."""

    is_stored: np.ndarray
    columns: list[Tensor]


class RowTable:
    """Columns of shape (rows, width), addressed by a key of `ROW_KEY_BYTES` for each row.

    Each write adds an immutable shard, so concurrent jobs need no lock. Shards are memory-mapped
    and each row has a checksum, so a lookup reads only its own rows, in any order.
    """

    def __init__(self, cache: Cache, directory: Path) -> None:
        self.cache, self.directory = cache, directory
        self._locations: dict[bytes, tuple[Path, int]] = {}
        self._indexed_paths: set[Path] = set()

    def __len__(self) -> int:
        return len(self._locations)

    def update_index(self) -> None:
        """Index the shards that were written since the last call."""
        for path in sorted(set(self.directory.glob("*.safetensors")) - self._indexed_paths):
            with suppress(*_READ_ERRORS, safetensors.SafetensorError):
                with safetensors.safe_open(path, "pt") as shard:
                    keys = shard.get_tensor("keys").numpy().view(f"V{ROW_KEY_BYTES}")[:, 0].tolist()
                self._locations |= {key: (path, row) for row, key in enumerate(keys)}
                self._indexed_paths.add(path)

    def read_rows(self, keys: Sequence[bytes]) -> StoredRows:
        """Return the stored rows of `keys`, with floats in float32. Damaged rows are missing."""
        requests: dict[Path, list[tuple[int, int]]] = defaultdict(list)
        for index, key in enumerate(keys):
            if location := self._locations.get(key):
                requests[location[0]].append((index, location[1]))
        is_stored, shard_indices, shard_columns = np.zeros(len(keys), bool), [], []
        for path, pairs in requests.items():
            indices, rows = np.array(pairs).T
            try:
                shard_columns.append(_read_shard(path, torch.from_numpy(rows)))
            except (*_READ_ERRORS, safetensors.SafetensorError):
                with suppress(OSError):  # or it could shadow the shard that replaces it
                    path.unlink()
                self._indexed_paths.discard(path)
                continue
            _mark_accessed(path)
            is_stored[indices] = True
            shard_indices.append(indices)
        if len(shard_columns) <= 1:
            return StoredRows(is_stored, shard_columns[0] if shard_columns else [])
        order = torch.from_numpy(np.concatenate(shard_indices).argsort())
        columns = [torch.cat(parts)[order] for parts in zip(*shard_columns, strict=True)]
        return StoredRows(is_stored, columns)

    def write_rows(self, keys: Sequence[bytes], columns: Sequence[Tensor]) -> None:
        """Add a shard of CPU tensors, unless a value is NaN or infinite."""
        floats = (column.numpy() for column in columns if column.is_floating_point())
        if not all(np.isfinite(values).all() for values in floats):
            return
        joined_keys = bytearray(b"".join(keys))
        key_column = torch.frombuffer(joined_keys, dtype=torch.uint8).view(-1, ROW_KEY_BYTES)
        columns = [compress_tensor(column).contiguous() for column in columns]
        entry = {str(index): column for index, column in enumerate(columns)}
        entry |= {"keys": key_column, "checksums": _compute_row_checksums([key_column, *columns])}
        name = hashlib.sha256(joined_keys).hexdigest()[:32]
        self.cache.write_file(self.directory / f"{name}.safetensors", entry)


def _read_shard(path: Path, rows: Tensor) -> list[Tensor]:
    with safetensors.safe_open(path, "pt") as shard:
        names = ["checksums", "keys", *map(str, range(len(shard.keys()) - 2))]
        checksums, keys, *columns = (shard.get_tensor(name).index_select(0, rows) for name in names)
    if not checksums.equal(_compute_row_checksums([keys, *columns])):
        raise ValueError(f"{path} is damaged")
    return [column.float() if column.is_floating_point() else column for column in columns]


def _compute_row_checksums(columns: Sequence[Tensor]) -> Tensor:
    """Return int64 (rows,): a sum of each row's bits, which also covers dtypes and widths."""
    layout = zlib.crc32(repr([(column.dtype, column.shape[1]) for column in columns]).encode())
    checksums = np.full(len(columns[0]), layout, np.int64)
    for column in columns:
        bits = column.view(_INTEGER_DTYPES[column.element_size()]).numpy()
        checksums = 31 * checksums + bits.sum(1, np.int64)
    return torch.from_numpy(checksums)
