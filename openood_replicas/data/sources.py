"""The formats of an image set. To add one, add an entry to `READERS`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, validate_choices, validate_range, validate_types
from ..files import get_default_cache_directory
from . import array_readers, download, in_memory, listing
from .class_order import NamedSet, match_class_names
from .images import OOD_LABEL, ImageSet

MAX_CLASSES = 10**6
_FORMATS = (
    "a directory, a .txt list, a .csv or .npz file, a list of paths, arrays or an indexable dataset"
)


@dataclass(frozen=True)
class Storage:
    """The directories and the MedMNIST resolution that all sets of a benchmark share."""

    data_root: Path
    cache_directory: Path
    medmnist_size: int


@dataclass(frozen=True)
class Reader:
    """How to recognize, locate, download and read one format."""

    # The second argument is the class count, or None if no labels are needed.
    read: Callable[[Source, int | None], NamedSet]
    suffixes: tuple[str, ...] = ()  # of the paths that select this format
    accepts: Callable[[Any], bool] | None = None  # tests a Python object, for an in-memory format
    get_path: Callable[[Source], Path] | None = lambda source: source.resolve_path(source.value)
    download: Callable[[Source], None] | None = None  # fetches whatever is missing
    has_class_names: bool = False
    extra_keys: tuple[str, ...] = ()  # of an entry, beside those that all formats have


def _read_directory(source: Source, class_count: int | None) -> NamedSet:
    if not source.file.is_dir():
        raise UserError(f"{source.file} is not a directory, a .txt list, or a .csv or .npz file.")
    return listing.read_image_directory(source.file, class_count is not None)


def _download_directory(source: Source) -> None:
    download.download_directory(source.file, source.storage.data_root)


def _read_list(source: Source, class_count: int | None) -> NamedSet:
    # `classes` renumbers the labels, so they are validated afterwards.
    class_count = None if source.classes else class_count
    return NamedSet(listing.read_list(source.file, source.images, class_count, source.lazy))


def _download_list(source: Source) -> None:
    download.download_for_list(source.file, source.images, source.storage.data_root)


def _read_csv(source: Source, class_count: int | None) -> NamedSet:
    return listing.read_csv(source.file, source.images, class_count is not None)


def _read_npz(source: Source, class_count: int | None) -> NamedSet:
    cache_directory = source.storage.cache_directory
    return NamedSet(array_readers.read_npz(source.file, source.split, cache_directory))


def _get_medmnist_path(source: Source) -> Path:
    storage = source.storage
    return array_readers.get_medmnist_path(storage.data_root, source.value, storage.medmnist_size)


def _read_medmnist(source: Source, class_count: int | None) -> NamedSet:
    size, cache_directory = source.storage.medmnist_size, source.storage.cache_directory
    return NamedSet(
        array_readers.read_medmnist(source.file, source.value, size, source.split, cache_directory)
    )


def _download_medmnist(source: Source) -> None:
    array_readers.download_medmnist(source.file, source.value, source.storage.medmnist_size)


def _get_svhn_path(source: Source) -> Path:
    return array_readers.get_svhn_path(source.resolve_path(source.value), source.split)


def _read_svhn(source: Source, class_count: int | None) -> NamedSet:
    return NamedSet(array_readers.read_svhn(source.file, source.split))


def _download_svhn(source: Source) -> None:
    array_readers.download_svhn(source.file)


def _read_demo(source: Source, class_count: int | None) -> NamedSet:
    validate_choices("demo set", [source.value], array_readers.load_demo_sets())
    return NamedSet(array_readers.load_demo_sets()[source.value])


def _read_array(source: Source, class_count: int | None) -> NamedSet:
    return in_memory.read_array(source.value, class_count is not None, source.description)


def _read_dataset(source: Source, class_count: int | None) -> NamedSet:
    labeled = class_count is not None
    return in_memory.read_dataset(source.value, source.images, labeled, source.description)


_SHIFT_KEYS = ("shift", "seed")
# By the key that names the format in a benchmark. A path with no listed suffix is a `folder`.
READERS = {
    "folder": Reader(_read_directory, download=_download_directory, has_class_names=True),
    "list": Reader(_read_list, suffixes=(".txt",), download=_download_list),
    "csv": Reader(_read_csv, suffixes=(".csv", ".tsv"), has_class_names=True),
    "npz": Reader(_read_npz, suffixes=(".npz",), extra_keys=_SHIFT_KEYS),
    "medmnist": Reader(
        _read_medmnist,
        get_path=_get_medmnist_path,
        download=_download_medmnist,
        extra_keys=_SHIFT_KEYS,
    ),
    "svhn": Reader(_read_svhn, get_path=_get_svhn_path, download=_download_svhn),
    "demo": Reader(_read_demo, get_path=None),
    "array": Reader(
        _read_array,
        accepts=in_memory.is_array,
        get_path=None,
        has_class_names=True,
        extra_keys=_SHIFT_KEYS,
    ),
    "dataset": Reader(
        _read_dataset, accepts=in_memory.is_dataset, get_path=None, has_class_names=True
    ),
}


def _detect_format(entry: Any) -> str:
    """Return the key in `READERS` for a path, a Python object or a mapping with that key."""
    if isinstance(entry, str | os.PathLike):
        suffix = Path(entry).suffix.lower()
        return next((key for key in READERS if suffix in READERS[key].suffixes), "folder")
    if isinstance(entry, Mapping):
        if len(keys := [key for key in READERS if key in entry]) != 1:
            raise UserError(
                f"A set that is a mapping needs exactly one of the keys {', '.join(READERS)}; "
                f"got {', '.join(map(str, entry)) or 'no keys'}."
            )
        return keys[0]
    for key, reader in READERS.items():
        if reader.accepts and reader.accepts(entry):
            return key
    raise UserError(f"A set must be {_FORMATS}; got a value of type {type(entry).__name__}.")


@dataclass(frozen=True, eq=False)
class Source:
    """One set of a benchmark, parsed but not yet read."""

    kind: str  # a key of `READERS`
    value: Any  # a path, the name of a MedMNIST or demo set, or a Python object
    split: str
    base_directory: Path  # of the entry's relative paths
    storage: Storage
    image_directory: str | Path | None = None
    classes: tuple[int, ...] = ()  # the labels to keep, renumbered in this order
    framed: bool = False  # already at the network's input size, so not enlarged to `pre_size`
    lazy: bool = False  # defers the check that a list's files exist until they are read
    shift: str | None = None  # a covariate shift that is applied to every image
    seed: int = 0  # of the shift
    # By `labeled`. Collecting a dataset's labels may decode all its images.
    _in_memory_sets: dict[bool, NamedSet] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, entry: Any, split: str, base_directory: Path, storage: Storage) -> Source:
        """Validate `entry`: a path, a Python object, or a mapping with a key of `READERS`."""
        kind = _detect_format(entry)
        if not isinstance(entry, Mapping):
            entry = {kind: entry}
        reader = READERS[kind]
        keys = [kind, "split", "images", "classes", "framed", *reader.extra_keys]
        validate_choices(f"key of a {kind} set", entry, keys)
        validate_types(f"A {kind} set", entry, split=str, classes=list, framed=bool, shift=str)
        if reader.accepts and not reader.accepts(entry[kind]):
            raise UserError(f"`{kind}` cannot be of type {type(entry[kind]).__name__}.")
        validate_choices("shift", filter(None, [entry.get("shift")]), array_readers.SHIFTS)
        validate_range("A set's `seed`", entry.get("seed", 0), 0, 2**32 - 1, whole=True)
        labels = entry.get("classes") or ()
        for label in labels:
            validate_range("A label in a set's `classes`", label, 0, MAX_CLASSES, whole=True)
        if len(set(labels)) < len(labels):
            raise UserError(f"A set's `classes` must not contain duplicates, got {list(labels)}.")
        return cls(
            kind,
            entry[kind] if reader.accepts else str(entry[kind]),
            entry.get("split", split),
            base_directory,
            storage,
            image_directory=entry.get("images"),
            classes=tuple(labels),
            framed=bool(entry.get("framed")),
            shift=entry.get("shift"),
            seed=entry.get("seed", 0),
        )

    def resolve_path(self, path: str | Path) -> Path:
        """Return `path`, with `~` expanded, relative to `base_directory`."""
        return self.base_directory / os.path.expanduser(str(path).replace("\\", "/"))

    @property
    def path(self) -> Path | None:
        """The set's file or directory, or None for a set in memory."""
        get_path = READERS[self.kind].get_path
        return get_path(self) if get_path else None

    @property
    def file(self) -> Path:
        """`path`, for a format that has one."""
        assert self.path is not None
        return self.path

    @property
    def images(self) -> Path:
        """The directory that the listed image paths are relative to."""
        if self.image_directory is not None:
            return self.resolve_path(self.image_directory)
        return self.path.parent if self.path else self.base_directory

    @property
    def description(self) -> str:
        """The set's name in messages."""
        return str(self.path or f"The in-memory {self.kind}")

    def exists(self) -> bool:
        """Return whether the set is in memory or its path exists."""
        return self.path is None or self.path.exists()

    def download(self) -> None:
        """Fetch the set if it is missing and published, and for a list also its images."""
        fetch = READERS[self.kind].download
        if fetch and (self.kind == "list" or not self.exists()):
            fetch(self)

    def list_class_names(self) -> list[str] | None:
        """Return the class names that the set declares, by label, or None if it has none."""
        if not (READERS[self.kind].has_class_names and self.exists()):
            return None
        if self.kind == "folder":  # without listing the images
            return listing.list_class_directories(self.file) if self.file.is_dir() else None
        names = self._read_set(MAX_CLASSES).class_names
        if names and self.classes:
            return [names[label] for label in self.classes if label < len(names)]
        return names

    def open(
        self, class_count: int | None = None, class_names: Sequence[str] | None = None
    ) -> ImageSet:
        """Read the set, with labels below `class_count`, or with `OOD_LABEL` if that is None.

        Where the set has class names too, its labels become indices into `class_names`.
        """
        images, declared_names = self._read_set(MAX_CLASSES if self.classes else class_count)
        # A directory's `classes` are indices into the benchmark's names, not into its own.
        if self.kind == "folder":
            images = self._match_labels(images, declared_names, class_names)
        if self.classes:
            images = images.select_rows(np.isin(images.labels, self.classes))
            images = images.with_labels((images.labels[:, None] == self.classes).argmax(1))
        elif self.kind != "folder":
            images = self._match_labels(images, declared_names, class_names)
        if not len(images):
            raise UserError(f"{self.description} contains no images.")
        if class_count is None:
            images = images.with_labels(OOD_LABEL)
        elif images.labels.min() < 0:
            raise UserError(
                f"{self.description} needs one label for each image: an integer from 0, or a name."
            )
        elif (label := images.labels.max()) >= class_count:
            raise UserError(
                f"{self.description} has the label {label}, but there are only {class_count} "
                "classes, numbered from 0."
            )
        if self.shift:
            images = array_readers.apply_shift(images, self.shift, self.seed)
        return replace(images, framed=self.framed)

    def _read_set(self, class_count: int | None) -> NamedSet:
        reader, labeled = READERS[self.kind], class_count is not None
        if not reader.accepts:
            return reader.read(self, class_count)
        if labeled not in self._in_memory_sets:
            self._in_memory_sets[labeled] = reader.read(self, class_count)
        return self._in_memory_sets[labeled]

    def _match_labels(
        self, images: ImageSet, declared_names: list[str] | None, class_names: Sequence[str] | None
    ) -> ImageSet:
        """Convert indices into `declared_names` to indices into `class_names`."""
        if not class_names or not len(images) or images.labels.min() < 0:
            return images
        labels, inverse = np.unique(images.labels, return_inverse=True)
        if declared_names is None:
            # In a CSV file, 10 means the class named "10" if every number is such a name.
            names = [str(label) for label in labels]
            if self.kind != "csv" or not set(names) <= set(class_names):
                return images
        elif labels[-1] >= len(declared_names):
            raise UserError(
                f"{self.description} has the label {labels[-1]}, but only "
                f"{len(declared_names)} class names."
            )
        else:
            names = [declared_names[label] for label in labels]
        matches = match_class_names(names, class_names)
        unknown_names = [name for name in names if name not in matches]
        validate_choices(f"class in {self.path or 'the in-memory set'}", unknown_names, class_names)
        return images.with_labels(np.array([matches[name] for name in names])[inverse])


def open_image_set(
    entry: Any,
    *,
    labeled: bool = False,
    class_names: Sequence[str] | None = None,
    cache_directory: Path | None = None,
) -> ImageSet:
    """Read a set in any format of `READERS`, outside a benchmark.

    Args:
        entry: A path, a Python object, or a mapping as in a benchmark's YAML.
        labeled: Whether to read labels. Otherwise each label is `OOD_LABEL`.
        class_names: The names that the labels index. The default is the set's own.
        cache_directory: Where a large npz file is unpacked.
    """
    storage = Storage(Path(), cache_directory or get_default_cache_directory(), medmnist_size=28)
    source = Source.parse(entry, "val", Path(), storage)
    if not source.exists():
        raise UserError(f"{source.description} does not exist.")
    if not labeled:
        return source.open()
    return source.open(len(class_names) if class_names else MAX_CLASSES, class_names)
