"""Resumable downloads whose files appear only when complete, and only once across processes."""

import hashlib
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock

from ..config.yaml_files import CONFIG_DIRECTORY, read_yaml
from ..errors import UserError
from .listing import iter_list_entries

DRIVE_URL = "https://drive.google.com/uc?id={}"
TIMEOUT_SECONDS = 60  # without receiving a byte
RETRY_COUNT = 5  # of each file, with exponential backoff
_LIST_DIRECTORY = "benchmark_imglist"
_CHECKPOINT_DIRECTORY = "checkpoints"
_UNPUBLISHED_PREFIX = "imagenet_1k/train/"  # OpenOOD lists these images, and publishes only val/


class _ChecksumError(Exception):
    pass


def compute_md5(path: Path) -> str:
    """Return the MD5 digest of `path`, cached until the file changes."""
    status = path.stat()
    return _compute_cached_md5(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _compute_cached_md5(path: Path, version: tuple[int, int, int]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _lock_downloads(directory: Path) -> FileLock:
    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory / ".download.lock")


@contextmanager
def _download_temporarily(url: str, target: Path, file_name: str, hint: str) -> Iterator[Path]:
    """Yield the file at `url`, in a temporary directory beside `target`.

    After a failure, that directory remains if a later call can resume from it.
    """
    import gdown

    directory = target.with_name(f".{target.name}.partial")
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / file_name
    try:
        gdown.download(
            url,
            str(path),
            use_cookies=False,
            resume=True,
            timeout=TIMEOUT_SECONDS,
            retries=RETRY_COUNT,
        )
        yield path
    except Exception as error:  # network, quota, disk and zip errors have no common base class
        is_corrupt = isinstance(error, zipfile.BadZipFile | zlib.error | EOFError | _ChecksumError)
        if is_corrupt or not any(file.stat().st_size for file in directory.iterdir()):
            shutil.rmtree(directory)
        else:
            hint += f" The next attempt resumes from {directory}. Delete that to start again."
        # gdown gives Drive's reason, such as its quota, between a heading and advice of its own.
        reason = " ".join(str(error).partition("You may still be able")[0].split()).rstrip(".")
        raise UserError(
            f"The download of {target.name} failed ({reason or type(error).__name__}).\n{hint}"
        ) from error
    shutil.rmtree(directory)


def download_file(url: str, md5: str, path: Path) -> None:
    """Download `url` to `path` unless that exists, and verify it against `md5`."""
    with _lock_downloads(path.parent):
        if path.exists():  # another process downloaded it while this one waited
            return
        hint = f"Try again, or save {url} as {path}."
        with _download_temporarily(url, path, path.name, hint) as temporary_path:
            if (actual_md5 := compute_md5(temporary_path)) != md5:
                raise _ChecksumError(f"its MD5 is {actual_md5}, expected {md5}")
            temporary_path.replace(path)


def _download_archive(url: str, target: Path) -> None:
    """Extract the zip file at `url` into `target`, keeping the files that exist there."""
    # The archives of lists and of checkpoints contain their own top-level directory.
    is_nested = target.name == _LIST_DIRECTORY or target.parent.name == _CHECKPOINT_DIRECTORY
    hint = f"Try again, or extract {url} into {target.parent if is_nested else target}."
    with _download_temporarily(url, target, "archive.zip", hint) as archive_path:
        extracted = archive_path.with_name("unpacked")
        try:
            with zipfile.ZipFile(archive_path) as archive:
                archive.extractall(extracted)  # verifies each CRC, and sanitizes member paths
            _move_missing(extracted / target.name if is_nested else extracted, target)
        finally:
            shutil.rmtree(extracted, ignore_errors=True)


def _move_missing(source: Path, target: Path) -> None:
    if not target.exists():
        shutil.move(source, target)
    elif source.is_dir():
        for child in source.iterdir():
            _move_missing(child, target / child.name)


def download_directory(directory: Path, data_root: Path, files: Sequence[Path] = ()) -> None:
    """Download `directory` if OpenOOD publishes it, and if it or one of `files` is missing."""
    for name, drive_id in read_yaml(CONFIG_DIRECTORY / "archives.yml").items():
        if data_root / name == directory:
            with _lock_downloads(data_root):
                # Checked under the lock, since another process may have just downloaded it.
                if not all(path.exists() for path in (directory, *files)):
                    _download_archive(DRIVE_URL.format(drive_id), directory)


def download_for_list(list_path: Path, image_directory: Path, data_root: Path) -> None:
    """Download OpenOOD's list `list_path` if it is missing, then the archives of missing images."""
    if not list_path.exists() and list_path.is_relative_to(data_root / _LIST_DIRECTORY):
        download_directory(data_root / _LIST_DIRECTORY, data_root, [list_path])
    if not list_path.exists():
        return
    missing_files = defaultdict(list)
    for _, name, _ in iter_list_entries(list_path, labeled=False):
        if not name.startswith(_UNPUBLISHED_PREFIX) and not (image_directory / name).exists():
            missing_files[name.partition("/")[0]].append(image_directory / name)
    for directory_name, files in sorted(missing_files.items()):
        download_directory(image_directory / directory_name, data_root, files)
