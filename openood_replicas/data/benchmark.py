"""A benchmark: its ID splits, its OOD sets and the settings that it gives."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config.resolver import GEOMETRY_KEYS, ConfigLayer, ConfigSource, create_layer
from ..errors import UserError, parse_model, validate_choices
from ..files import get_default_cache_directory
from .benchmark_config import BenchmarkConfig, find_benchmark_config
from .benchmark_schema import BenchmarkSchema, get_recipe, get_resize_crop, is_medmnist
from .bit_depth import PixelRange, as_pixel_range
from .class_order import match_class_names, pad_class_names
from .images import ImageSet, MissingImagesError
from .preprocessing import Normalization, ResizeCrop
from .sources import MAX_CLASSES, Source, Storage

log = logging.getLogger(__name__)
ID_SPLITS = ("train", "val", "test")
SINGLE_SETS = (*ID_SPLITS, "ood_val")
SET_GROUPS = ("csid", "near", "far")  # each holds sets by name; csid is covariate-shifted ID data
STANDARD_SETS = (*SINGLE_SETS, "near", "far")
SET_KEYS = (*STANDARD_SETS, "csid")


@dataclass
class Benchmark:
    """The opened sets of a benchmark, and its settings."""

    name: str
    num_classes: int
    resize_crop: ResizeCrop | None  # None leaves it to the network
    normalization: Normalization | None
    augment: str | None
    bank: str = "auto"
    classes: list[str] | None = None
    train: ImageSet | None = None
    val: ImageSet | None = None
    test: ImageSet | None = None
    ood_val: ImageSet | None = None
    near: dict[str, ImageSet] = field(default_factory=dict)
    far: dict[str, ImageSet] = field(default_factory=dict)
    csid: dict[str, ImageSet] = field(default_factory=dict)
    pixel_range: PixelRange | None = None
    pixel_rules: str = "v2"
    normalization_type: str | None = None
    sources: Mapping[str, ConfigSource] = field(default_factory=dict)  # of the user's settings
    is_builtin: bool = False
    alphabetical: bool = False  # only the sorted names give the order of the classes
    class_texts: dict[str, str] = field(default_factory=dict)  # for prompts, by class name
    missing_train: str | None = None  # why it lacks the training set that it names

    def get_config_layers(self) -> list[ConfigLayer]:
        """Return its settings for `resolve_config`, in one layer for each source."""
        values: dict[str, Any] = {key: getattr(self, key) for key in ("augment", "bank", "classes")}
        values["pixel_range"] = self.pixel_range
        if self.resize_crop:
            values |= {key: getattr(self.resize_crop, key) for key in GEOMETRY_KEYS}
        if self.normalization:
            values |= asdict(self.normalization)
        # On OpenOOD's benchmarks, a name that OpenOOD has gives OpenOOD's numbers.
        is_openood = self.pixel_rules == "openood"
        values["use_adaptive_defaults"] = not is_openood
        # OpenOOD's CIFAR networks, and the demo's, are trained with the benchmark's recipe.
        is_cifar = is_openood and self.name in ("cifar10", "cifar100")
        values["is_recipe_known"] = is_cifar or (self.is_builtin and self.name == "demo")
        layers = []
        for source in (ConfigSource.ARGUMENT, ConfigSource.USER_YAML, ConfigSource.BENCHMARK):
            keys = [
                key for key in values if self.sources.get(key, ConfigSource.BENCHMARK) == source
            ]
            layers.append(create_layer(source, "the YAML", {key: values[key] for key in keys}))
        return layers

    def get_split(self, name: str) -> ImageSet:
        """Return the set `name`, or raise if the benchmark lacks it."""
        if (images := getattr(self, name)) is None:
            raise UserError(f"This needs a `{name}` set, which the benchmark {self.name} lacks.")
        return images

    def get_datasets(self) -> dict[str, ImageSet]:
        """Return its sets by name, such as `train` and `near/NAME`."""
        sets = {key: getattr(self, key) for key in SINGLE_SETS if getattr(self, key)}
        for group in SET_GROUPS:
            sets |= {f"{group}/{name}": images for name, images in getattr(self, group).items()}
        return sets

    def set_datasets(self, sets: Mapping[str, ImageSet]) -> None:
        """Replace all its sets. This is the inverse of `get_datasets`."""
        for key in SINGLE_SETS:
            setattr(self, key, sets.get(key))
        for group in SET_GROUPS:
            names = (name for name in sets if name.startswith(f"{group}/"))
            setattr(self, group, {name.partition("/")[2]: sets[name] for name in names})

    def reorder_classes(self, class_names: Sequence[str]) -> None:
        """Renumber the labels to index `class_names`, which must hold each of its classes."""
        indices = match_class_names(self.classes or [], class_names)
        new_labels = np.array([indices[name] for name in self.classes or []])
        sets = self.get_datasets()
        for name, images in sets.items():
            if name.partition("/")[0] in (*ID_SPLITS, "csid"):
                sets[name] = images.with_labels(new_labels[images.labels])
        self.set_datasets(sets)
        self.classes, self.alphabetical = list(class_names), False


def load_benchmark(  # noqa: PLR0913 (all but two are keyword-only)
    id_data: str | Path | BenchmarkConfig,
    data_root: str | Path = "data",
    *,
    size: int | None = None,
    ood: Sequence[str] | None = None,
    only: Sequence[str] = STANDARD_SETS,
    optional_train: bool = False,
    lazy_train: bool = False,
    download: bool = False,
    cache_dir: Path | None = None,
    classes: Sequence[str] | None = None,
    recorded_classes: list[str] | None = None,
) -> Benchmark:
    """Open every set, so that a missing or broken one is named before any work starts.

    Args:
        id_data: A benchmark's name, its YAML file, or that file's keys.
        data_root: The directory with the data of the built-in benchmarks.
        size: The value of `--size`.
        ood: The names of the near and far sets to open. The default is all.
        only: The keys of the sets to open.
        optional_train: Whether to continue without a training set that is missing.
        lazy_train: Whether to check the files of a training list only when they are read.
        download: Whether to download missing sets.
        cache_dir: Where large arrays are unpacked.
        classes: The value of `--classes`.
        recorded_classes: The class names in the network's record.
    """
    data_root, values, base = Path(data_root), id_data, Path()
    if not isinstance(values, dict):
        values, base = find_benchmark_config(values, data_root)
    values = {key: value for key, value in values.items() if value is not None}
    schema = parse_model(BenchmarkSchema, values, "the benchmark")
    sources = dict.fromkeys(values.keys() - set(schema.defaults), ConfigSource.USER_YAML)
    if size and (schema.image_size or not (schema.medmnist_size or is_medmnist(schema))):
        # Otherwise `size` only selects a MedMNIST file.
        sources |= dict.fromkeys(GEOMETRY_KEYS, ConfigSource.ARGUMENT)
    resize_crop = get_resize_crop(schema, size)
    medmnist_size = (resize_crop and resize_crop.source_size) or 28
    storage = Storage(data_root, cache_dir or get_default_cache_directory(), medmnist_size)
    all_sets = _parse_sets(schema, base / schema.base, storage, ood)
    sets = {name: source for name, source in all_sets.items() if name.partition("/")[0] in only}
    missing_train = _check_sets_exist(sets, optional_train, download)
    if (schema.mean is None) != (schema.std is None):
        raise UserError("A benchmark gives both `mean` and `std`, or neither.")
    benchmark = Benchmark(
        str(schema.name),
        schema.num_classes or 0,
        resize_crop,
        Normalization(schema.mean, schema.std) if schema.mean and schema.std else None,
        get_recipe(schema, base),
        schema.bank,
        pixel_range=as_pixel_range(schema.pixel_range) if schema.pixel_range else None,
        pixel_rules=schema.pixel_rules,
        normalization_type=schema.normalization_type,
        sources=sources,
        is_builtin="test" in schema.defaults,
        missing_train=missing_train,
    )
    id_sets = {name: all_sets[name] for name in ID_SPLITS if name in all_sets}
    _find_classes(benchmark, classes or schema.classes, id_sets, sets, recorded_classes)
    opened = {}
    for name, source in sets.items():
        if name == "train" and lazy_train:
            source = replace(source, lazy=True)
        try:
            is_labeled = name.partition("/")[0] in (*ID_SPLITS, "csid")
            labels = (benchmark.num_classes, benchmark.classes) if is_labeled else ()
            opened[name] = source.open(*labels)
        except MissingImagesError as error:
            if not (optional_train and name == "train"):
                raise
            benchmark.missing_train = str(error)
    benchmark.set_datasets(opened)
    return benchmark


def create_missing_train_error(reader: str, reason: str) -> UserError:
    """Return the error for a method or a step, `reader`, that lacks the training set."""
    return UserError(
        f"{reader} reads the training set, which is missing. {reason}\n"
        "Check the path and --data-root, or add --download (it has no ImageNet training images)."
    )


def select_ood_sets[Value](
    sets: Mapping[str, Value], ood: Sequence[str] | None
) -> dict[str, Value]:
    """Return `sets` without the near and far sets that `ood` does not name. None keeps all."""
    members = {name: name.partition("/")[2] for name in sets if name.startswith(("near/", "far/"))}
    if len({*members.values(), "nearood", "farood"}) < len(members) + 2:
        raise UserError("OOD sets need different names, and not `nearood` or `farood`.")
    validate_choices("OOD set", ood or (), members.values())
    excluded = {name for name in members if ood is not None and members[name] not in ood}
    return {name: value for name, value in sets.items() if name not in excluded}


def _parse_sets(
    schema: BenchmarkSchema, base: Path, storage: Storage, ood: Sequence[str] | None
) -> dict[str, Source]:
    entries = {key: getattr(schema, key) for key in SINGLE_SETS if key in schema.model_fields_set}
    for group in SET_GROUPS:
        entries |= {f"{group}/{name}": entry for name, entry in getattr(schema, group).items()}
    splits = {"train": "train", "val": "val", "ood_val": "val"}
    return {
        name: Source.parse(entry, splits.get(name, "test"), base, storage)
        for name, entry in select_ood_sets(entries, ood).items()
    }


def _check_sets_exist(sets: dict[str, Source], optional_train: bool, download: bool) -> str | None:
    """Remove the optional `sets` that are missing. Return why the training set is, if so."""
    if download:
        for source in sets.values():
            source.download()
    missing_train = None
    if optional_train and "train" in sets and not sets["train"].exists():
        missing_train = f"There is no {sets.pop('train').path}."
    if "ood_val" in sets and not (download or sets["ood_val"].exists()):
        # It only selects hyperparameters, and the runner says when it cannot.
        log.warning(f"There is no {sets.pop('ood_val').path}.")
    if missing := [name for name, source in sets.items() if not source.exists()]:
        names = ", ".join(name.rpartition("/")[2] for name in missing)
        raise UserError(
            f"Missing sets: {names} (there is no {sets[missing[0]].path}).\n"
            "Check the path and --data-root, add --download, or select other sets with --ood."
        )
    return missing_train


def _find_classes(
    benchmark: Benchmark,
    explicit_names: Sequence[Any] | None,
    id_sets: dict[str, Source],
    opened_sets: dict[str, Source],
    recorded_names: list[str] | None,
) -> None:
    """Set the class count and names: the user's, the record's, or those that the sets declare."""
    sources = {name: x for name, x in id_sets.items() if x.kind != "folder" or x.exists()}
    first, count, names = next(iter(sources.values()), None), benchmark.num_classes, None
    if explicit_names:
        names, benchmark.class_texts = _split_class_texts(explicit_names, first)
        if len(set(names)) < len(names):
            raise UserError(f"A name appears twice in `classes`: {', '.join(names)}.")
    elif first and (declared_names := first.list_class_names()) is not None:
        others = [x for name, x in sources.items() if name in opened_sets and x is not first]
        names = _merge_class_names(first, declared_names, others, count, recorded_names)
        benchmark.alphabetical = names is not recorded_names and first.path is not None
    count = count or len(names or ())
    if not count:
        if not first:
            raise UserError("There is no ID set. Add --id-test, or `test:` in the YAML.")
        count = int(first.open(MAX_CLASSES).labels.max()) + 1
    has_directories = any(source.kind == "folder" for source in sources.values())
    if names is None and not has_directories and len(recorded_names or ()) == count:
        names = recorded_names
    benchmark.num_classes, benchmark.classes = count, names and pad_class_names(names, count)


def _split_class_texts(
    entries: Sequence[Any], source: Source | None
) -> tuple[list[str], dict[str, str]]:
    """Return the class names, and the TEXT of each entry `NAME=TEXT` that is no class's name."""
    names, texts = [str(entry) for entry in entries], {}
    if not any("=" in name for name in names):
        return names, {}
    declared_names = (source and source.list_class_names()) or []
    for index, entry in enumerate(names):
        name, _, text = entry.rpartition("=")
        if name and text and entry not in declared_names:
            names[index], texts[name] = name, text
    return names, texts


def _merge_class_names(
    first: Source,
    names: list[str],
    others: list[Source],
    class_count: int,
    recorded_names: list[str] | None,
) -> list[str]:
    if not names:
        raise UserError(f"{first.description} needs a subdirectory of images for each class.")
    if recorded_names and (matches := match_class_names(names, recorded_names)):
        if unknown := [name for name in names if name not in matches]:
            raise UserError(
                f"The network was trained with no class '{unknown[0]}'. Rename it in "
                f"{first.description}, or give the names in the network's order as `classes:`."
            )
        return recorded_names
    for source in others:
        if len(names) < class_count:  # the first set lacks a class that another may have
            other_names = source.list_class_names() or []
            names = sorted({*names, *other_names - match_class_names(other_names, names).keys()})
    return names
