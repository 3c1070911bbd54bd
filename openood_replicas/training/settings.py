"""Training settings from OpenOOD-style YAML files and `--section.key value` overrides."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.yaml_files import (
    CONFIG_DIRECTORY,
    OPENOOD_LAUNCH,
    find_yaml,
    list_builtin_configs,
    merge_configs,
    parse_default_marker,
    parse_yaml,
    read_yaml,
    resolve_references,
)
from ..data.benchmark_config import BenchmarkConfig, convert_openood_config
from ..data.bit_depth import PixelRange, as_pixel_range
from ..errors import UserError, validate_choices, validate_range, validate_types
from ..names import MAX_REPLICAS
from ..replicas.sampler import SAMPLINGS
from .migration import migrate_benchmark_config

# Keys of OpenOOD's files that configure its launcher or describe its dataset, by section.
_IGNORED_KEYS = {
    "": "save_output merge_option num_gpus num_workers num_machines machine_rank pipeline "
    "evaluator recorder",
    "dataset": "num_classes pre_size image_size interpolation normalization_type num_workers "
    "num_gpus num_machines split_names val test",
    "dataset.train": "dataset_class data_dir imglist_pth shuffle",
    "network": "num_classes num_gpus image_size",
}
_TEXT_KEYS = ("name", "checkpoint", "output_dir", "mark", "exp_name")  # YAML would cut "run #2"
SCHEDULES = ("cosine", "step", "onecycle")


@dataclass(frozen=True)
class TrainingSettings:
    """The settings that determine the weights. The field names are stored with each run."""

    id_data: str | BenchmarkConfig
    size: int | None
    mean: list[float] | None
    std: list[float] | None
    arch: str
    width: int | None
    temperature: float | None
    start_from: str | None
    finetune: bool
    augment: str | None
    sampling: str
    batch_size: int
    epochs: int
    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool
    schedule: str
    seed: int
    pixel_range: PixelRange | None = None

    def __post_init__(self) -> None:
        validate_range("dataset.train.batch_size", self.batch_size, 2, 10**6, whole=True)
        validate_choices("preprocessor.sampling", [self.sampling], SAMPLINGS)
        max_epochs = MAX_REPLICAS if self.sampling == "stratified" else 10**5
        validate_range("optimizer.num_epochs", self.epochs, 1, max_epochs, whole=True)
        validate_range("optimizer.lr", self.lr, 1e-9, 100)
        validate_range("optimizer.momentum", self.momentum, 0, 1)
        validate_range("optimizer.weight_decay", self.weight_decay, 0, 1)
        validate_range("seed", self.seed, 0, 2**31, whole=True)
        validate_choices("schedule", [self.schedule], SCHEDULES)

    def get_optimization_settings(self) -> dict[str, Any]:
        """Return the optimization settings that seeds must share to be averaged."""
        names = "finetune sampling batch_size epochs lr momentum weight_decay nesterov schedule"
        return {name: getattr(self, name) for name in names.split()}

    @property
    def benchmark(self) -> str | None:
        """The equivalent value of `--id-data`, or None if there is none."""
        if isinstance(self.id_data, dict):
            name = self.id_data["name"]
            return name if name in list_builtin_configs("benchmarks") else None
        path = Path(self.id_data)
        return str(path.resolve()) if path.suffix.lower() in (".yml", ".yaml") else self.id_data


def read_settings(
    configs: Sequence[str | Path], overrides: Sequence[str], data_root: Path
) -> tuple[TrainingSettings, Path]:
    """Return the settings and the run directory. `overrides` take precedence over `configs`."""
    defaults = read_yaml(CONFIG_DIRECTORY / "training_defaults.yml")
    paths = [find_yaml(name, "pipelines/train", "training config") for name in configs]
    files = [_remove_run_keys(read_yaml(path)) for path in paths]
    layers = [*files, merge_configs(*_parse_overrides(overrides))]
    config = merge_configs(defaults, *layers)
    placeholder = {"dataset": {"num_classes": None}}  # network files refer to it; it is unused
    config = resolve_references(config, merge_configs(placeholder, OPENOOD_LAUNCH, config))
    _check_keys(config, defaults)
    dataset, network, optimizer = config["dataset"], config["network"], config["optimizer"]
    validate_choices("optimizer", [optimizer["name"]], ["sgd"])
    validate_choices("trainer", [config["trainer"]["name"]], ["base", "finetune"])
    finetune, recipe = config["trainer"]["name"] == "finetune", config["preprocessor"]["name"]
    if finetune and not network["name"].endswith("_cosine"):
        cosine_flag = f"--network.name={network['name']}_cosine"
        return read_settings(configs, [*overrides, cosine_flag], data_root)
    pretrained = network["pretrained"] or finetune or any(map(_has_active_checkpoint, layers))
    if pretrained and not network["checkpoint"]:
        raise UserError("Fine-tuning and network.pretrained need --network.checkpoint FILE.")
    is_openood_file = "imglist_pth" in dataset["train"]
    if not is_openood_file and (extra_keys := sorted(set(dataset) - set(defaults["dataset"]))):
        raise UserError(
            f"dataset.{extra_keys[0]} applies only in OpenOOD's dataset files. "
            "With a benchmark's name, use dataset.size, dataset.mean and dataset.std."
        )
    # The directory name has the stem of a benchmark's YAML file, not its whole path.
    name = config["exp_name"].replace(str(dataset["name"]), Path(dataset["name"]).stem)
    directory = Path(str(config["output_dir"]), name)
    id_data = dataset["name"]
    if is_openood_file:
        origin = next((p for p, f in zip(paths, files, strict=True) if "dataset" in f), Path())
        id_data = convert_openood_config(config, data_root, origin)
        id_data = migrate_benchmark_config(id_data, directory)
    pixel_range = dataset["pixel_range"]
    settings = TrainingSettings(
        id_data=id_data,
        size=dataset["size"],
        mean=dataset["mean"],
        std=dataset["std"],
        arch=network["name"],
        width=network["width"],
        temperature=parse_default_marker(network["temperature"]),
        start_from=network["checkpoint"] if pretrained else None,
        finetune=finetune,
        augment=None if recipe == "base" else recipe,
        sampling=config["preprocessor"]["sampling"],
        batch_size=dataset["train"]["batch_size"],
        epochs=optimizer["num_epochs"],
        seed=config["seed"],
        pixel_range=None if pixel_range is None else as_pixel_range(pixel_range),
        lr=optimizer["lr"],
        momentum=optimizer["momentum"],
        weight_decay=optimizer["weight_decay"],
        nesterov=optimizer["nesterov"],
        schedule=optimizer["schedule"],
    )
    return settings, directory


def _remove_run_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the output path and disabled options that OpenOOD writes to a run's config.yml."""
    if Path(str(config.get("output_dir"))).as_posix().endswith(f"/{config.get('exp_name')}"):
        del config["output_dir"], config["exp_name"]
        if not config.get("preprocessor", {}).get("randaugment", {"enable": True})["enable"]:
            del config["preprocessor"]["randaugment"]
    return config


def _has_active_checkpoint(config: dict[str, Any]) -> bool:
    """OpenOOD's network files name a checkpoint beside `pretrained: False`."""
    network = config.get("network") or {}
    return "checkpoint" in network and "pretrained" not in network


def _parse_overrides(overrides: Sequence[str]) -> list[dict[str, Any]]:
    tokens = [part for t in overrides for part in (t.split("=", 1) if t.startswith("--") else [t])]
    if len(tokens) % 2 or not all(flag.startswith("--") for flag in tokens[::2]):
        raise UserError(f"Write each override as `--section.key value`: {' '.join(overrides)}")
    layers = []
    for flag, text in zip(tokens[::2], tokens[1::2], strict=True):
        keys = flag[2:].split(".")
        layer: Any = text if keys[-1] in _TEXT_KEYS else parse_yaml(text, flag)
        for key in reversed(keys):
            layer = {key: layer}
        layers.append(layer)
    return layers


def _check_keys(config: Any, defaults: dict[str, Any], section: str = "") -> None:
    valid_keys = [*defaults, *_IGNORED_KEYS.get(section, "").split()]
    validate_choices(f"key in {section or 'the config'}", config, valid_keys)
    types = {key: type(value) for key, value in defaults.items() if key != "mark"}
    validate_types(section or "The config", config, **types)
    for key, default in defaults.items():
        if config[key] is None and default is not None:
            raise UserError(f"`{key}` has no value in {section or 'the config'}.")
        if isinstance(default, dict):
            _check_keys(config[key], default, f"{section}.{key}".lstrip("."))
