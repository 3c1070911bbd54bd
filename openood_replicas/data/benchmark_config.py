"""Lookup of a benchmark's config, and conversion from OpenOOD's dataset files."""

import ast
import importlib.util
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.yaml_files import (
    OPENOOD_LAUNCH,
    find_yaml,
    list_builtin_configs,
    merge_configs,
    read_yaml,
    resolve_references,
)
from ..errors import UserError
from .array_readers import load_medmnist_catalog

BenchmarkConfig = dict[str, Any]
DEFAULT_NORMALIZATION = {"mean": 0.5, "std": 0.5}
_NORMALIZATION_MODULE = "openood/preprocessors/transform.py"
_OPENOOD_GROUPS = {"near": ("nearood", "osr"), "far": ("farood",), "csid": ("csid",)}


def _read_builtin_benchmark(name: str) -> BenchmarkConfig:
    return read_yaml(list_builtin_configs("benchmarks")[name])


def get_standard_normalization(normalization_type: str | None) -> dict[str, Any] | None:
    """Return `mean` and `std` for a type in OpenOOD's dataset files. One file gives None."""
    if normalization_type in ("cifar10", "cifar100", "imagenet", "imagenet200"):
        return _get_builtin_normalization(normalization_type)
    if normalization_type == "covid":
        return {"mean": 0.4907, "std": 0.2697}
    return (
        DEFAULT_NORMALIZATION
        if normalization_type in (None, "mnist", "aircraft", "cub", "cars")
        else None
    )


def find_openood_checkouts(origin: Path) -> list[Path]:
    """Return candidate OpenOOD roots: the ancestors of `origin`, then the OpenOOD in use."""
    directories = list(origin.resolve().parents)
    if root := os.environ.get("OPENOOD_ROOT"):
        directories.append(Path(root))
    elif installed := importlib.util.find_spec("openood"):
        directories += [Path(path).parent for path in installed.submodule_search_locations or []]
    return directories


def find_named_normalization(normalization_type: str | None, origin: Path) -> dict[str, Any] | None:
    """Return `mean` and `std` from the checkout that contains `origin`, or the OpenOOD in use."""
    for directory in find_openood_checkouts(origin):
        path = directory / _NORMALIZATION_MODULE
        if normalization := _parse_normalization(path, normalization_type):
            return normalization
    # The plugin adds the built-in benchmarks to OpenOOD's table.
    if normalization_type in list_builtin_configs("benchmarks"):
        return _get_builtin_normalization(normalization_type)
    return get_standard_normalization(normalization_type)


def _get_builtin_normalization(name: str) -> dict[str, Any]:
    config = _read_builtin_benchmark(name)
    return {key: config[key] for key in ("mean", "std")}


def _parse_normalization(path: Path, normalization_type: str | None) -> dict[str, Any] | None:
    """Return a literal `normalization_dict[normalization_type]`, without executing `path`."""
    with suppress(OSError, SyntaxError, ValueError, TypeError):
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.Assign([ast.Name("normalization_dict")], ast.Dict(keys, values)):
                    names = [getattr(key, "value", key) for key in keys]
                    if entry := dict(zip(names, values, strict=True)).get(normalization_type):
                        mean, std = ast.literal_eval(entry)
                        return {"mean": mean, "std": std}
    return None


def find_benchmark_config(name: str | Path, data_root: Path) -> tuple[BenchmarkConfig, Path]:
    """Return the config of the benchmark or YAML file `name`, and the base of its paths."""
    if match := re.fullmatch(r"(\w+mnist\w*?)_(\d+)", str(name)):
        config, base_directory = find_benchmark_config(match[1], data_root)
        return config | {"medmnist_size": int(match[2])}, base_directory
    if str(name).endswith("mnist") and name not in list_builtin_configs("benchmarks"):
        return _mark_as_defaults(_create_medmnist_config(str(name))), data_root
    path = find_yaml(name, "benchmarks", "benchmark")
    config = read_yaml(path)
    if "dataset" in config or "ood_dataset" in config:
        return _read_openood_files(path, data_root), Path()
    config = {"name": path.stem} | config
    if Path(name).suffix.lower() in (".yml", ".yaml"):
        return config, path.parent
    return _mark_as_defaults(config), data_root


def _mark_as_defaults(config: BenchmarkConfig) -> BenchmarkConfig:
    """List all keys under `defaults`, so that a network's record takes precedence over them."""
    return config | {"defaults": list(config)}


def get_benchmark_recipe(name: str) -> str | None:
    """Return the name of the default recipe of the benchmark `name`, if it has one."""
    if name in list_builtin_configs("benchmarks"):
        return _read_builtin_benchmark(name)["augment"]
    return "crop" if name in ("mnist", "mnist6", "usps") else None  # a flip changes a digit


def _create_medmnist_config(name: str) -> BenchmarkConfig:
    """Return a benchmark with the MedMNIST set `name` as ID, against PathMNIST and its OOD sets."""
    info = load_medmnist_catalog().get(name)
    if not info or "multi-label" in info["task"]:
        raise UserError(f"{name} is not a 2D MedMNIST set with one label for each image.")
    template = _read_builtin_benchmark("pathmnist")
    ood_sets = template["near"] | template["far"] | {"pathmnist": {"medmnist": "pathmnist"}}
    ood_val = template["ood_val"] if template["ood_val"]["medmnist"] != name else None
    return {
        "name": name,
        "num_classes": len(info["label"]),
        "augment": "resized_crop_flip",
        "ood_val": ood_val,
        "far": {key: entry for key, entry in ood_sets.items() if key != name},
        **{key: template[key] for key in ("medmnist_size", "mean", "std")},
        **{split: {"medmnist": name} for split in ("train", "val", "test")},
    }


def _read_openood_files(path: Path, data_root: Path) -> BenchmarkConfig:
    """Read a pair such as `x.yml` and `x_ood.yml`, given either, or a run's `config.yml`."""
    stem = re.sub(r"_(oe|osr|(fs|adversarial_)?ood)$", "", path.stem)
    files = [file for file in (path.with_stem(stem), path) if file.is_file()]
    config = merge_configs(*map(read_yaml, files))
    dataset = config.get("dataset")
    name = str(dataset.get("name") if isinstance(dataset, dict) else stem).removesuffix("_oe")
    builtin_name = None
    if "ood_dataset" not in config:
        is_run_config = "output_dir" in config  # a training run saves no OOD sets
        if is_run_config:
            builtin_name = match_builtin_benchmark(dataset, ["test"])
        if not builtin_name:
            config = merge_configs(config, _read_ood_file(path, [stem, name], is_run_config))
    config = merge_configs(OPENOOD_LAUNCH, config)
    sections = {key: config[key] for key in ("dataset", "ood_dataset") if key in config}
    benchmark = convert_openood_config(resolve_references(sections, config), data_root, path)
    if builtin_name:
        builtin = _read_builtin_benchmark(builtin_name)
        for key in ("ood_val", *_OPENOOD_GROUPS):
            benchmark[key] = _resolve_paths(data_root, builtin.get(key))
        benchmark["augment"] = builtin["augment"]
    return benchmark


def _read_ood_file(path: Path, stems: Sequence[str], search_checkouts: bool) -> dict[str, Any]:
    """Return the first `<stem>_ood` or `<stem>_osr` file beside `path`, or an empty dict."""
    directories = [path.parent]
    if search_checkouts:
        for root in find_openood_checkouts(path):
            directories += root.glob("configs/datasets/*")
    names = [f"{stem}_{task}{path.suffix}" for stem in stems for task in ("ood", "osr")]
    files = (directory / name for directory in directories for name in names)
    return next((read_yaml(file) for file in files if file.is_file()), {})


def _resolve_paths(root: Path, entry: Any) -> Any:
    if isinstance(entry, dict):
        return {key: _resolve_paths(root, value) for key, value in entry.items()}
    return root / entry if isinstance(entry, str) else entry


def match_builtin_benchmark(
    dataset: Any, splits: Sequence[str] = ("train", "val", "test")
) -> str | None:
    """Return the built-in benchmark that has the list files of `dataset`, under any data root."""
    with suppress(KeyError, TypeError):
        name = str(dataset["name"]).removesuffix("_oe")
        config = _read_builtin_benchmark(name)
        if all(Path(dataset[key]["imglist_pth"]).match(config[key]["list"]) for key in splits):
            return name
    return None


def has_ood_validation_set(config: dict[str, Any]) -> bool:
    """Return whether `ood_dataset.val` is held out. In open-set files it is an ID or test list."""
    dataset, ood = config["dataset"], config.get("ood_dataset", {})
    if "val" not in ood:
        return False
    groups = [ood[key] for keys in _OPENOOD_GROUPS.values() for key in keys if key in ood]
    sections = [dataset[split] for split in dataset["split_names"]]
    sections += [group[name] for group in groups for name in group["datasets"]]
    list_paths = [Path(section["imglist_pth"]) for section in sections]
    return Path(ood["val"]["imglist_pth"]) not in list_paths


def _check_supported(dataset: dict[str, Any], ood: dict[str, Any], origin: Path) -> None:
    if str(dataset["name"]).endswith("_double_label"):
        raise UserError(
            f"{origin} is for MOS, whose lists give each image two labels. Use the plain dataset "
            "file."
        )
    if ood.get("split_names") == ["val"] and dataset.get("val") == dataset.get("test"):
        raise UserError(
            f"{origin} is for anomaly detection, with no classifier and no OOD test set. Use "
            "main.py."
        )


def _resolve_data_path(path: str, data_root: Path) -> Path:
    parts = Path(path).parts
    return data_root.joinpath(*parts[1:]) if parts[:1] == ("data",) else Path(path)


def _convert_section(section: dict[str, Any], data_root: Path) -> dict[str, Path]:
    return {
        "list": _resolve_data_path(section["imglist_pth"], data_root),
        "images": _resolve_data_path(section["data_dir"], data_root),
    }


def _convert_plugin_dataset(config: dict[str, Any], data_root: Path) -> BenchmarkConfig:
    """Return the benchmark behind the plugin's `BenchmarkDataset`, with the listed OOD sets."""
    name = config["dataset"]["train"]["imglist_pth"].partition("/")[0]
    benchmark: BenchmarkConfig = find_benchmark_config(name, data_root)[0] | {"base": data_root}
    ood = config.get("ood_dataset", {})
    for group, openood_group in (("near", "nearood"), ("far", "farood")):
        if openood_group in ood:
            names = ood[openood_group]["datasets"]
            benchmark[group] = {name: benchmark[group][name] for name in names}
    return benchmark


def convert_openood_config(
    config: dict[str, Any], data_root: Path, origin: Path
) -> BenchmarkConfig:
    """Convert OpenOOD's `dataset` and `ood_dataset` sections, with `./data` as `data_root`."""
    try:
        dataset, ood = config["dataset"], config.get("ood_dataset", {})
        if dataset["train"].get("dataset_class") == "BenchmarkDataset":
            return _convert_plugin_dataset(config, data_root)
        _check_supported(dataset, ood, origin)
        benchmark = {key: dataset[key] for key in ("name", "num_classes", "pre_size", "image_size")}
        for split in dataset["split_names"]:
            if split != "oe":  # outliers for training
                benchmark[split] = _convert_section(dataset[split], data_root)
        has_ood_val = has_ood_validation_set(config)
        benchmark["ood_val"] = _convert_section(ood["val"], data_root) if has_ood_val else None
        for group, openood_groups in _OPENOOD_GROUPS.items():
            sections = [ood[key] for key in openood_groups if key in ood]
            benchmark[group] = {
                name: _convert_section(section[name], data_root)
                for section in sections
                for name in section["datasets"]
            }
    except KeyError as error:
        raise UserError(f"{origin} lacks the key {error}, which OpenOOD needs too.") from error
    except (TypeError, AttributeError) as error:
        raise UserError(f"{origin} is not laid out as OpenOOD's dataset files are.") from error
    if (normalization_type := dataset.get("normalization_type")) is not None:
        normalization_type = str(normalization_type)
    return benchmark | {
        **(find_named_normalization(normalization_type, origin) or {}),
        "normalization_type": normalization_type,
        "augment": get_benchmark_recipe(str(dataset["name"]).removesuffix("_oe")),
        "interpolation": dataset.get("interpolation", "bilinear"),
        "exif": False,
        "pixel_rules": "openood",
        "defaults": ["augment"] if normalization_type else ["augment", "mean", "std"],
    }
