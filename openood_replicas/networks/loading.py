"""Loading of a network from a checkpoint, a hub or a factory function."""

import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config.yaml_files import import_callable
from ..errors import UserError
from ..introspection import get_parameters
from .base import Network, build_network
from .checkpoint import (
    Weights,
    add_zero_bias,
    create_network_from_weights,
    infer_architecture,
    load_weights_strictly,
    read_checkpoint_file,
    read_record,
)
from .frozen import join_heads
from .hub import (
    TORCHVISION,
    build_hub,
    get_timm_preprocessing,
    get_torchvision_weights,
    get_weights_preprocessing,
    is_hub,
)
from .state_dicts import find_head_name, rename_keys, select_state_dict

Record = dict[str, Any]
# The flags of timm's training script that determine the evaluation preprocessing.
_TIMM_FLAGS = ("input_size", "img_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Optional settings for loading a network.

    Attributes:
        temperature: The temperature of a cosine head, if it is not the recorded one.
        wrap: A function that adds a method's layers before the weights are loaded.
        state_dict_key: Selects one of several state_dicts in the checkpoint.
        input_size: A hub model's input size, if it is not the published one.
        infer_class_count: Whether the checkpoint's class count overrides `num_classes`.
    """

    temperature: float | None = None
    wrap: Callable[[nn.Module], nn.Module] | None = None
    state_dict_key: str | None = None
    input_size: int | None = None
    infer_class_count: bool = False


def load_network(
    checkpoint: Path | None, arch: str | None, num_classes: int, options: LoadOptions | None = None
) -> tuple[nn.Module, Record]:
    """Return the network of `checkpoint` or `arch` in eval mode, and its record."""
    options = options or LoadOptions()
    network: Any
    if checkpoint:
        network, record = _load_checkpoint(checkpoint, arch, num_classes, options)
    elif not arch or ":" not in arch:
        raise UserError("Name the weights with --checkpoint FILE or --root DIR.")
    else:
        if is_hub(arch):
            network, record = build_hub(arch, None, options.input_size)
        else:
            network, record = _build_with_factory_weights(arch, num_classes), {"arch": arch}
        network = options.wrap(network) if options.wrap else network
    network.eval()
    if is_hub(record["arch"]):
        network = join_heads(network)
    if record.get("classes"):
        network.class_names = tuple(record["classes"])
    return network, record


def _load_checkpoint(
    checkpoint: Path, arch: str | None, num_classes: int, options: LoadOptions
) -> tuple[nn.Module, Record]:
    record, content = read_record(checkpoint), read_checkpoint_file(checkpoint)
    weights = select_state_dict(content, options.state_dict_key, checkpoint)
    temperature = options.temperature
    if arch == record.get("arch") or not arch:
        arch = record.get("arch")
        temperature = record.get("temperature") if temperature is None else temperature
    elif record.get("arch") == f"{arch}_cosine":
        raise UserError(
            f"{checkpoint} is on record as {arch}_cosine, not {arch}. Leave out --arch."
        )
    network: nn.Module
    if arch and ":" in arch:
        flags = _get_timm_flags(content) if arch.startswith("timm:") else {}
        input_size = options.input_size or flags.get("input_size", [flags.get("img_size")])[-1]
        network, defaults = build_external_network(arch, num_classes, input_size)
        if options.infer_class_count and (count := _count_classes(weights, network)) != num_classes:
            network, defaults = build_external_network(arch, count, input_size)
        if flags:
            defaults |= get_timm_preprocessing(network, flags)
        record = defaults | record
        if is_hub(arch):
            weights = add_zero_bias(network, weights, arch, checkpoint)
    elif options.wrap:
        arch = arch or infer_architecture(weights).removesuffix("_cosine")
        network = build_network(arch, num_classes)
    else:
        if arch:
            network = create_network_from_weights(weights, arch, checkpoint, temperature)
        else:
            network = _create_inferred_network(weights, checkpoint, temperature)
        if "framing" not in record:
            record = _get_default_preprocessing(network) | record
        return network, record | {"arch": network.arch}
    network = options.wrap(network) if options.wrap else network
    load_weights_strictly(network, weights, arch, checkpoint)
    return network, record | {"arch": arch}


def _get_timm_flags(content: dict[str, Any]) -> Record:
    """Return the preprocessing flags that timm's training script stored in the checkpoint."""
    arguments = content.get("args")
    flags = arguments if isinstance(arguments, dict) else getattr(arguments, "__dict__", {})
    if not {"model", "crop_pct"} <= flags.keys():  # another script's flags may mean other things
        return {}
    return {name: flags[name] for name in _TIMM_FLAGS if flags.get(name)}


def _count_classes(weights: Weights, network: nn.Module) -> int:
    return len(rename_keys(network, weights).get(f"{find_head_name(network)}.weight", ()))


def _create_inferred_network(
    weights: Weights, origin: object, temperature: float | None
) -> Network:
    if (arch := infer_architecture(weights)).endswith("_cosine"):
        logging.getLogger(__name__).warning(
            f"{origin} has no head bias, so it is assumed to have a cosine head. If it does, give "
            f"--arch {arch}, and --temperature if that is not the COD paper's. "
            f"If the head is linear, give --arch {arch.removesuffix('_cosine')}."
        )
    try:
        return create_network_from_weights(weights, arch, origin, temperature)
    except UserError as error:
        raise UserError(
            f"{error}\nNo built-in architecture matches the weights, and that one is the closest. "
            "For another, give --arch timm:NAME or --arch module:factory."
        ) from error


def _get_default_preprocessing(network: Network) -> Record:
    """Return torchvision's preprocessing where OpenOOD uses it: for Swin, ViT and RegNet."""
    arch = network.arch
    if arch == "resnet50" or arch not in TORCHVISION or network.fc.out_features != 1000:
        return {}
    record = get_weights_preprocessing(weights := get_torchvision_weights(arch))
    logging.getLogger(__name__).warning(
        f"No preprocessing is on record, so that of {weights} is assumed: resize to "
        + "{pre_size} px ({interpolation}) and crop to {image_size}.".format(**record["framing"])
    )
    return record


def load_classifier(
    checkpoint: str | Path,
    arch: str | None = None,
    temperature: float | None = None,
    weights: str | None = None,
) -> nn.Module:
    """Load a checkpoint of one of the architectures in `openood-replicas list`.

    Args:
        checkpoint: A `state_dict` that was saved by torch or safetensors.
        arch: The architecture. By default it is the one that training recorded beside the file, or
            else the one whose keys match.
        temperature: The temperature of a cosine head. By default it is the recorded one, or else
            the COD paper's.
        weights: The key of the `state_dict` to load if the file holds several, as in `"model_ema"`.

    Returns:
        The network, on the CPU and in eval mode. Its `training_record` attribute holds the recorded
            preprocessing and augmentation, which `evaluate` and `ReplicaMedian` then use.
    """
    if arch and ":" in arch:
        raise UserError(
            "load_classifier loads only the architectures in `openood-replicas list`. "
            f"Build {arch} yourself, or pass checkpoint= and arch= to evaluate."
        )
    options = LoadOptions(temperature=temperature, state_dict_key=weights)
    network, record = load_network(Path(checkpoint), arch, 0, options)
    assert isinstance(network, Network)
    network.training_record = record
    return network


def _call_factory(arch: str, num_classes: int | None, keep_defaults: bool) -> nn.Module:
    """Call the factory `arch`, passing the class and channel counts by parameter name."""
    factory, arguments = import_callable(arch), {}
    for name, parameter in get_parameters(factory).items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if arch.startswith("torchvision.models") and not keep_defaults:
                arguments["num_classes"] = num_classes
            continue
        required = parameter.default is parameter.empty
        if re.fullmatch(r"(n|nb|num)_?(class(es)?|labels)", name):
            if required or not keep_defaults:
                arguments[name] = num_classes
        elif required and re.fullmatch(r"(in|input|n|num)_?chan(s|nels?)", name):
            arguments[name] = 3  # a checkpoint of one channel narrows the first layer
        elif required:
            raise UserError(
                f"{arch} needs the argument `{name}`. Name a function that takes none, "
                "or only `num_classes`."
            )
    if not isinstance(network := factory(**arguments), nn.Module):
        raise UserError(f"{arch}() returns a {type(network).__name__}, not an nn.Module.")
    return network


def _build_with_factory_weights(arch: str, num_classes: int) -> nn.Module:
    network, digest = _call_factory(arch, num_classes, keep_defaults=True), hashlib.sha256()
    for tensor in (*network.parameters(), *network.buffers()):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    logging.getLogger(__name__).warning(
        f"With no --checkpoint, the weights are those that {arch} itself gives "
        f"(sha256 {digest.hexdigest()}). They are random unless it loads trained ones."
    )
    return network


def build_external_network(
    arch: str, num_classes: int | None, size: int | None = None
) -> tuple[nn.Module, Record]:
    """Build a hub or factory network, with its default weights if `num_classes` is None."""
    if is_hub(arch):
        return build_hub(arch, num_classes, size)
    return _call_factory(arch, num_classes, keep_defaults=num_classes is None), {}
