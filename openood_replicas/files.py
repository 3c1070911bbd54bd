"""Atomic file writes, and protection of existing files at output paths.

A manifest records the name and SHA-256 of each output. The checks reject an existing file that the
manifest does not list. A write replaces a file only if it still has the recorded hash, and first
copies any other file to `NAME.oldN.SUFFIX`.
"""

import csv
import hashlib
import io
import itertools
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from .errors import UserError

FORMAT_VERSION = 1  # of manifests and settings files
MANIFEST_NAME = ".openood-replicas.manifest"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_logger = logging.getLogger(__name__)


def get_default_cache_directory() -> Path:
    """Return $OPENOOD_REPLICAS_CACHE, or the platform's user cache directory."""
    directory = os.environ.get("OPENOOD_REPLICAS_CACHE")
    return Path(directory) if directory else platformdirs.user_cache_path("openood-replicas")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, or its symlink target, if the block succeeds."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace `path` atomically and keep its file mode. `durable` calls fsync before the rename."""
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:  # The original error names the temporary path, or no path.
        raise OSError(error.errno, error.strerror, str(path)) from error


def encode_json(content: Any) -> bytes:
    """Return `content` as indented JSON. Values without a JSON type become strings."""
    return (json.dumps(content, indent=1, default=str) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    """Replace `path` atomically with `content` as JSON."""
    write_bytes(path, encode_json(content))


def format_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Return `rows` as CSV, with an apostrophe before text that a spreadsheet would evaluate."""

    def escape_cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)
        return f"'{value}" if is_formula else value

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return buffer.getvalue()


def check_outputs(*paths: Path | None) -> None:
    """Check that `paths` are distinct and writable, and are new files or earlier outputs.

    Call it before the long computation. It skips None.
    """
    targets = set()
    for path in filter(None, paths):
        if path.exists() and not path.is_file():
            raise UserError(f"Output path {path} is a directory or a device. Expected a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UserError(f"Output file {path} is read-only. Specify another path.")
        if path.resolve() in targets:
            raise UserError(f"Two outputs are the same file, {path}. Specify different paths.")
        targets.add(path.resolve())
        check_output_directory(path.parent)
        check_output_directory(path.resolve().parent)
        _reject_unlisted_files(path.parent / MANIFEST_NAME, [path.name])


def check_output_group(directory: Path, group: str, names: Iterable[str]) -> None:
    """Check that each of `names` in `directory` is a new file or an earlier output of `group`."""
    check_output_directory(directory)
    _reject_unlisted_files(directory / f".{group}.manifest", names)


def check_output_directory(directory: Path, require_empty: bool = False) -> None:
    """Create `directory` and check that it is writable. `require_empty` ignores hidden files."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"Cannot write to {directory}: it is a file. Expected a directory.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}.") from error
    if require_empty and any(directory.glob("[!.]*")):
        raise UserError(f"{directory} is not empty. Expected a new or empty directory.")


def write_output(
    path: Path, content: bytes, keep_previous: bool = False, settings: dict[str, Any] | None = None
) -> Path | None:
    """Write `content` to the output `path`, and return the path of the backup if one was made.

    An existing file is backed up unless it is an unmodified earlier output. An earlier output is
    backed up too with `keep_previous`, or if it was made with other `settings`.
    """
    manifest_path = path.parent / MANIFEST_NAME
    recorded_hash = None if keep_previous else _read_manifest(manifest_path).get(path.name)
    if settings is not None and (backup_path := _record_settings(path, settings)):
        write_bytes(path, content)
    else:
        backup_path = _replace_file(path, content, recorded_hash)
    # The manifest is read again because another process may have added an entry.
    entry = {path.name: hashlib.sha256(content).hexdigest()}
    _write_manifest(manifest_path, _read_manifest(manifest_path) | entry)
    return backup_path


def write_output_group(directory: Path, group: str, files: Mapping[str, bytes]) -> None:
    """Write `files` (relative path to content), and remove the unmodified rest of `group`."""
    check_output_group(directory, group, files)
    manifest_path = directory / f".{group}.manifest"
    recorded_hashes = _read_manifest(manifest_path)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    _write_manifest(manifest_path, hashes | recorded_hashes)  # An interrupted write can be retried.
    for name in recorded_hashes.keys() - files.keys():
        path = directory / name
        is_contained = path.resolve().is_relative_to(directory.resolve())
        if is_contained and path.is_file() and _hash_file(path) == recorded_hashes[name]:
            path.unlink()
            if path.parent != directory and not any(path.parent.iterdir()):
                path.parent.rmdir()
    for name, content in files.items():
        _replace_file(directory / name, content, recorded_hashes.get(name))
    _write_manifest(manifest_path, hashes)


def get_settings_path(path: Path) -> Path:
    """Return the path of the file that records the settings of the output `path`."""
    return path.with_suffix(".settings.json")


def back_up_if_settings_changed(path: Path, settings: dict[str, Any]) -> None:
    """Record the `settings` of the output `path`. Move a file with other settings to a backup."""
    if _record_settings(path, settings):
        path.resolve().unlink()


def _record_settings(path: Path, settings: dict[str, Any]) -> Path | None:
    """Write the settings file of `path`. If the settings changed, return the backup of `path`."""
    settings_path = get_settings_path(path)
    content = encode_json({"format_version": FORMAT_VERSION, **settings})
    with suppress(FileNotFoundError, ValueError):
        if json.loads(settings_path.read_bytes()) == json.loads(content):
            return None
    backup_path = _back_up_file(path) if path.exists() else None
    if backup_path and settings_path.exists():
        settings_path.rename(get_settings_path(backup_path))
    write_output(settings_path, content)
    return backup_path


def _reject_unlisted_files(manifest_path: Path, names: Iterable[str]) -> None:
    recorded_hashes = _read_manifest(manifest_path)
    for name in names:
        path = manifest_path.parent / name
        if name not in recorded_hashes and path.exists() and path.stat().st_size:
            raise UserError(
                f"{path} exists, and this version of openood-replicas did not write it. "
                "Move or delete it, or specify another output path."
            )


def _replace_file(path: Path, content: bytes, recorded_hash: str | None) -> Path | None:
    """Write `content`, and return the backup of an existing file with an unknown hash."""
    known_hashes = recorded_hash, hashlib.sha256(content).hexdigest()
    needs_backup = path.is_file() and path.stat().st_size and _hash_file(path) not in known_hashes
    backup_path = _back_up_file(path) if needs_backup else None
    write_bytes(path, content)
    return backup_path


def _back_up_file(path: Path) -> Path:
    candidates = (path.with_suffix(f".old{index}{path.suffix}") for index in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    with write_atomically(backup_path) as temporary_path:
        shutil.copy2(path, temporary_path)
    _logger.warning(f"Backed up the previous {path.name} as {backup_path}.")
    return backup_path


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(path: Path) -> dict[str, str]:
    """Return the hash of each file name. A missing or corrupt manifest lists no file."""
    try:
        return dict(json.loads(path.read_bytes())["files"])
    except OSError, ValueError, KeyError, TypeError:
        return {}


def _write_manifest(path: Path, hashes: dict[str, str]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "files": list(hashes.items())})
