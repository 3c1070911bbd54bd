"""A classifier together with the preprocessing and the recipe that it expects."""

import hashlib
import inspect
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import nn

from ..config.resolver import GEOMETRY_KEYS, ConfigSource, RunConfig, resolve_config
from ..config.yaml_files import ensure_list
from ..data.benchmark import Benchmark
from ..data.precedence import (
    add_default_recipe,
    add_network_layers,
    get_network_recipe,
    resolve_normalization,
    resolve_resize_crop,
)
from ..data.preprocessing import Normalization, ResizeCrop
from ..networks.base import Network
from ..networks.copies import list_hooks
from ..networks.cosine import CosineHead
from ..networks.frozen import FrozenClassifier
from ..networks.hub import get_library_name, get_library_version, is_hub
from ..networks.huggingface import VisionModel
from ..networks.loading import Record
from ..replicas.recipe import load_recipes
from .extractor import find_library_stages, get_default_stages
from .inspection import ModelInfo, inspect_model

_NON_FUNCTIONAL_ATTRIBUTES = ("training", "name_or_path", "class_names")


@dataclass
class Model:
    """A network with its preprocessing, replica recipe and provenance."""

    network: nn.Module
    arch: str
    resize_crop: ResizeCrop
    normalization: Normalization
    recipe: Any  # an argument for `load_recipe`
    layers: tuple[str, ...] | None = None  # the early stages, if not the default ones
    code: str | None = None  # from `get_code_identifier`; None disables caching
    notes: dict[str, Any] = field(default_factory=dict)  # extra provenance entries
    hub_config: Record | None = None  # rebuilds a hub model offline
    config: RunConfig = field(default_factory=resolve_config)  # all settings of its run
    is_published: bool = False  # whether its weights come from a hub, and not from the user's data
    has_unfitted_probe: bool = False
    extra: Model | None = None  # the extra backbone, which takes the same pixels

    @cached_property
    def info(self) -> ModelInfo:
        """The result of `inspect_model`, which rejects an unusable network before any work."""
        return inspect_model(self.network, self.resize_crop.image_size, self.layers)

    @property
    def num_classes(self) -> int:
        return self.info.class_count

    def to_record(self) -> Record:
        """Return the settings that are stored with a checkpoint or a detector."""
        heads = [m for m in self.network.modules() if isinstance(m, CosineHead)]
        resize_crop = asdict(self.resize_crop)
        if not self.resize_crop.squash:  # a run resumes only if its record is unchanged
            del resize_crop["squash"]
        if self.resize_crop.framed_size is None:
            del resize_crop["framed_size"]
        layers = self.layers
        # For transformers models, a stored None means no stages: older files had none for DeiT.
        if layers is None and self.arch.startswith("hf:"):
            layers = get_default_stages(self.network) or None
        return {
            "arch": self.arch,
            "temperature": heads[0].temperature if heads else None,
            "framing": resize_crop,
            "normalisation": asdict(self.normalization),
            "recipe": self.recipe,
            "layers": layers,
        } | ({"hub_config": self.hub_config} if self.hub_config else {})


def get_code_identifier(network: nn.Module, arch: str) -> str | None:
    """Return a string that identifies the computation of `network`, apart from its weights.

    It covers the library version and each module's settings. It is None if the network has hooks
    or any code from outside this package and the model's library, which cannot be versioned.
    """
    if list_hooks(network):
        return None
    if isinstance(network, FrozenClassifier):
        network = network.backbone
    packages = {"openood_replicas", "torch", "torchvision"}
    if is_hub(arch):
        name = f"{arch} {get_library_version(arch)}"
        packages.add(get_library_name(arch))
    elif isinstance(network, Network):
        name = type(network).__name__
    else:
        return None
    digest = hashlib.sha256()
    for module in network.modules():
        attributes = {k: v for k, v in vars(module).items() if k not in _NON_FUNCTIONAL_ATTRIBUTES}
        values = (v.func if isinstance(v, partial) else v for v in attributes.values())
        code = [type(module), type(module).forward, *filter(inspect.isroutine, values)]
        origins = {(getattr(item, "__module__", None) or "torch").split(".")[0] for item in code}
        if "forward" in attributes or not origins <= packages:
            return None
        settings = {key: value for key, value in attributes.items() if _is_literal(value)}
        if isinstance(module, VisionModel):
            settings |= module.model.config.to_dict() | {"_name_or_path": None}
        digest.update(repr([[item.__qualname__ for item in code], settings]).encode())
    return f"{name} {digest.hexdigest()}"


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str | None)


def resolve_layer_names(network: nn.Module, layers: Sequence[str] | None) -> tuple[str, ...] | None:
    """Return `layers`, with the prefix `backbone.` on those that are in a probe's backbone."""
    names = dict(network.backbone.named_modules()) if isinstance(network, FrozenClassifier) else {}
    return tuple(f"backbone.{n}" if n in names else n for n in ensure_list(layers or [])) or None


def assemble_model(
    network: nn.Module, record: Record, benchmark: Benchmark, config: RunConfig
) -> Model:
    """Resolve the settings of `network` from `config`, its `record` and `benchmark`."""
    config = add_network_layers(config, record, benchmark)
    config.log_conflicts([*GEOMETRY_KEYS, "pixel_range", "mean", "std", "classes"])
    resize_crop = resolve_resize_crop(config, record, benchmark)
    config = add_default_recipe(config, record, resize_crop.image_size)
    recipe = get_network_recipe(record, benchmark, resize_crop.image_size)
    if record.get("recipe") and config.get_source("augment") == ConfigSource.USER_YAML:
        used, recorded = (
            load_recipes(source)[0] for source in (config.augment[0], record["recipe"])
        )
        if used.to_dict().get("steps") != recorded.to_dict().get("steps"):
            logging.getLogger(__name__).warning(
                f"Using your recipe {used.name}, where the network's record has {recorded.name}."
            )
    arch = record.get("arch") or getattr(network, "arch", type(network).__name__)
    layers: Sequence[str] | None = config.layers
    if not (layers or get_default_stages(network)):
        layers = find_library_stages(network)
    code = get_code_identifier(network, arch)
    return Model(
        network,
        arch,
        resize_crop,
        resolve_normalization(config, benchmark),
        recipe,
        resolve_layer_names(network, layers),
        f"{code} {config.cache_key}" if config.cache_key else code,
        {key: record[key] for key in ("weights", "head", "probe") if key in record},
        record.get("hub_config"),
        config,
        bool(record.get("published")),
    )
