"""This package's benchmarks and preprocessors in OpenOOD's Evaluator and YAML pipelines."""

import logging
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..config.yaml_files import list_builtin_configs
from ..data.array_readers import MEDMNIST_SIZES
from ..data.benchmark import SET_KEYS, Benchmark, create_missing_train_error, load_benchmark
from ..data.benchmark_config import get_benchmark_recipe
from ..data.loaders import ImageDataset, Preprocessor, create_openood_loaders
from ..data.preprocessing import Normalization, ResizeCrop
from ..errors import UserError
from .importer import patch_function, patch_method

BenchmarkLoader = Callable[[str], Benchmark]  # takes the Evaluator's `data_root`


@dataclass
class _RegisteredBenchmark:
    settings: Benchmark  # with no split loaded
    preprocessor: Preprocessor
    load: BenchmarkLoader


_registered_benchmarks: dict[str, _RegisteredBenchmark] = {}
# (name, needs_training_set) of the postprocessor whose Evaluator is being constructed.
current_method: ContextVar[tuple[str, bool]] = ContextVar(
    "current_method", default=("The postprocessor", False)
)


class _LoadersWithoutTrain(dict[str, Any]):
    """ID loaders that raise `error` when the `train` loader is looked up."""

    def __init__(self, loaders: dict[str, Any], error: UserError) -> None:
        super().__init__({split: loaders[split] for split in loaders if split != "train"})
        self.error = error

    def __missing__(self, split: str) -> Any:
        raise self.error if split == "train" else KeyError(split)


class _NormalizationMarker:
    """An identity transform with the `mean` and `std` that OpenOOD reads off a `Compose`."""

    def __init__(self, normalization: Normalization) -> None:
        self.normalization = normalization
        self.mean, self.std = normalization.mean, normalization.std

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs


def add_benchmark_source(
    id_data: Any, name: str | None, size: int | None = None, ood: Sequence[str] | None = None
) -> str:
    """Add the benchmark that `load_benchmark` reads from `id_data`, and return its name."""
    settings = load_benchmark(id_data, size=size, ood=ood, only=())
    settings.name = name or settings.name
    load = partial(load_benchmark, id_data, size=size, ood=ood, only=SET_KEYS, optional_train=True)
    add_benchmark(settings, load)
    return settings.name


def add_benchmark(settings: Benchmark, load: BenchmarkLoader) -> None:
    """Add a benchmark to OpenOOD's tables. The Evaluator gets its splits from `load(data_root)`."""
    from openood.evaluation_api.datasets import DATA_INFO
    from openood.postprocessors.info import num_classes_dict
    from openood.preprocessors.transform import normalization_dict

    name, normalization = settings.name, settings.normalization
    if not (settings.resize_crop and normalization):
        raise UserError(f"For OpenOOD, the benchmark {name} must give image_size, mean and std.")
    preprocessor = Preprocessor(settings.resize_crop, normalization)
    _registered_benchmarks[name] = _RegisteredBenchmark(settings, preprocessor, load)
    DATA_INFO.setdefault(name, {"num_classes": settings.num_classes})
    num_classes_dict[name] = settings.num_classes
    normalization_dict[name] = [list(normalization.mean), list(normalization.std)]


def get_dataset_benchmark(dataset: Any) -> Benchmark:
    """Return the benchmark settings for `dataset`, which OpenOOD names `<benchmark>_<split>`."""
    name = getattr(dataset, "name", "").rpartition("_")[0]
    if name in _registered_benchmarks:
        return _registered_benchmarks[name].settings
    if name in list_builtin_configs("benchmarks"):
        return load_benchmark(name, only=())
    pixel_rules = "openood" if type(dataset).__module__.startswith("openood.") else "v2"
    return Benchmark(name, 0, None, None, get_benchmark_recipe(name), pixel_rules=pixel_rules)


def install_benchmarks() -> None:
    """Add the built-in benchmarks to OpenOOD, and patch its data loading to serve them."""
    from openood.datasets import utils
    from openood.evaluation_api import Evaluator, datasets, preprocessor

    for name in sorted(list_builtin_configs("benchmarks").keys() - datasets.DATA_INFO.keys()):
        add_benchmark_source(name, name)
    for size in MEDMNIST_SIZES:
        add_benchmark_source("pathmnist", f"pathmnist_{size}", size)
    patch_function(datasets.data_setup, _download_unless_registered)
    patch_function(datasets.get_id_ood_dataloader, _create_loaders)
    patch_function(preprocessor.get_default_preprocessor, _get_default_preprocessor)
    patch_method(Evaluator, "hyperparam_search", _sweep_if_possible)
    patch_method(Evaluator, "_eval_ood", _evaluate_group)
    utils.BenchmarkDataset = _create_benchmark_dataset


def _download_unless_registered(original: Any, data_root: str, id_data_name: str) -> None:
    if id_data_name not in _registered_benchmarks:
        original(data_root, id_data_name)


def _get_default_preprocessor(original: Any, data_name: str, *args: Any, **kwargs: Any) -> Any:
    entry = _registered_benchmarks.get(data_name)
    return entry.preprocessor if entry else original(data_name, *args, **kwargs)


def _create_loaders(
    original: Any, id_name: str, data_root: str, preprocessor: Any, **options: Any
) -> Any:
    if entry := _registered_benchmarks.get(id_name):
        benchmark = replace(entry.load(data_root), name=id_name)
        resize_crop = entry.preprocessor.resize_crop
        loaders = create_openood_loaders(benchmark, resize_crop, preprocessor, **options)
        reason = benchmark.missing_train
    else:
        if "imagenet" in id_name:
            create = partial(original, id_name, data_root, **options)
            loaders = _create_imagenet_loaders(create, preprocessor)
        else:
            loaders = original(id_name, data_root, preprocessor, **options)
        reason = _describe_missing_images(loaders["id"].get("train"))
    if reason:
        name, needs_training_set = current_method.get()
        error = create_missing_train_error(name, reason)
        if needs_training_set:
            raise error
        loaders["id"] = _LoadersWithoutTrain(loaders["id"], error)
    return loaders


def _create_imagenet_loaders(create: Callable[[Any], Any], preprocessor: Any) -> Any:
    """For ImageNet-C, OpenOOD reads `mean` and `std` from three preprocessor types only."""
    from torchvision.transforms import Compose

    if not isinstance(preprocessor, Preprocessor):
        try:
            return create(preprocessor)
        except TypeError as error:
            if error.args:  # OpenOOD's own check has no message
                raise
            raise UserError(
                "On ImageNet, `preprocessor` must be a Compose that ends in Normalize, a "
                f"torchvision preset or `net.preprocessor`, got a {type(preprocessor).__name__}."
            ) from error
    loaders = create(Compose([preprocessor, _NormalizationMarker(preprocessor.normalization)]))
    if "imagenet_c" in loaders["csid"]:  # OpenOOD keeps its 224 px, whatever the network's size
        dataset = loaders["csid"]["imagenet_c"].dataset
        uncropped = replace(preprocessor, resize_crop=preprocessor.resize_crop.remove_crop_margin())
        dataset.preprocessor = dataset.transform_image = uncropped
    return loaders


def _describe_missing_images(loader: Any) -> str | None:
    """OpenOOD distributes ImageNet's training list without the images."""
    dataset: Any = getattr(loader, "dataset", None)
    for line in getattr(dataset, "imglist", [])[:1]:
        if not os.path.isfile(path := os.path.join(dataset.data_dir, line.split(" ")[0])):
            return f"There is no {path}."
    return None


def _sweep_if_possible(original: Any, evaluator: Any) -> None:
    if all("val" in evaluator.dataloader_dict[group] for group in ("id", "ood")):
        original(evaluator)
    else:
        logging.getLogger(__name__).warning(
            "No sweep: it needs ID and OOD validation sets. The default hyperparameters are used."
        )


def _evaluate_group(
    original: Any, evaluator: Any, id_list: Any, ood_split: str = "near", *args: Any, **kwargs: Any
) -> np.ndarray:
    """Return a row of NaN for an empty near or far group, on which OpenOOD would crash."""
    from openood.evaluators.metrics import compute_all_metrics

    if evaluator.dataloader_dict["ood"][ood_split]:
        return original(evaluator, id_list, ood_split, *args, **kwargs)
    labels = np.array([0, -1])
    column_count = len(compute_all_metrics(labels, labels, labels))  # v1.5 has more columns
    return np.full((1, column_count), np.nan)


def _create_benchmark_dataset(
    name: str,
    imglist_pth: str,
    data_dir: str,
    num_classes: int,
    preprocessor: Any,
    data_aux_preprocessor: Any,
) -> ImageDataset:
    """Act as a `dataset_class` whose `imglist_pth` is `pathmnist/train` or `pathmnist/far/dtd`."""
    id_data, split, *ood_names = imglist_pth.split("/")
    benchmark = load_benchmark(id_data, data_dir, only=[split], ood=ood_names or None)
    images = getattr(benchmark, split)[ood_names[0]] if ood_names else benchmark.get_split(split)
    resize_crop = benchmark.resize_crop or ResizeCrop(1, 1)
    return ImageDataset(name, images, num_classes, resize_crop, preprocessor, data_aux_preprocessor)
