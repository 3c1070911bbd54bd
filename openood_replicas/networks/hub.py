"""`timm:NAME`, `hf:NAME` and `torchvision:NAME[@WEIGHTS]` models and their preprocessing."""

import pickle
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..data.preprocessing import ResizeCrop
from ..errors import UserError, get_first_line, validate_choices
from .base import Network
from .checkpoint import create_network_from_weights, read_checkpoint_file
from .huggingface import build_transformers_model
from .state_dicts import rename_keys

Record = dict[str, Any]
_PACKAGES = {"timm": "timm", "hf": "transformers", "torchvision": "torchvision"}
# For each built-in architecture: torchvision's model name, and its weights name without version.
TORCHVISION = {
    "resnet50": ("resnet50", "IMAGENET1K_V"),
    "swin-t": ("swin_t", "IMAGENET1K_V"),
    "vit-b-16": ("vit_b_16", "IMAGENET1K_V"),
    "regnet": ("regnet_y_16gf", "IMAGENET1K_SWAG_E2E_V"),
}


def get_torchvision_weights(arch: str, version: int = 1) -> Any:
    """Return the member of torchvision's `WeightsEnum` for `arch`, without a download."""
    from torchvision.models import get_model_weights  # slow to import

    validate_choices("architecture for --tvs-pretrained", [arch], TORCHVISION)
    model_name, prefix = TORCHVISION[arch]
    versions = {
        weights.name.removeprefix(prefix): weights
        for weights in get_model_weights(model_name)
        if weights.name.startswith(prefix)
    }
    validate_choices(f"--tvs-version of {arch}", [str(version)], versions)
    return versions[str(version)]


def get_weights_preprocessing(weights: Any) -> Record:
    """Return the `framing` and `normalisation` record entries of a torchvision `WeightsEnum`."""
    preset = weights.transforms()
    resize_crop = ResizeCrop(preset.resize_size[0], preset.crop_size[0], preset.interpolation.value)
    return {
        "framing": asdict(resize_crop),
        "normalisation": {"mean": preset.mean, "std": preset.std},
    }


def load_published(arch: str, version: int = 1) -> tuple[Network, Record]:
    """Return the built-in `arch` with torchvision's weights of `version`, and its record."""
    weights = get_torchvision_weights(arch, version)
    record = get_weights_preprocessing(weights)
    record |= {"arch": arch, "weights": str(weights), "published": True}
    if arch == "regnet":  # OpenOOD does not enlarge ImageNet-C to this network's 384 px
        record["framing"]["framed_size"] = 224
    network = create_network_from_weights(download_weights(weights), arch, weights)
    return network, record


def download_weights(weights: Any) -> Any:
    """Return the state_dict of a torchvision `WeightsEnum`, downloaded once to torch's cache."""
    try:
        return weights.get_state_dict(check_hash=True, weights_only=True, map_location="cpu")
    except pickle.UnpicklingError:  # torch rejects its format from before 1.6
        file_name = weights.url.rpartition("/")[2]
        return read_checkpoint_file(Path(torch.hub.get_dir(), "checkpoints", file_name))
    except Exception as error:  # any connection, disk or file error
        raise UserError(
            f"Cannot load {weights}: {get_first_line(error)}.\nDownload {weights.url} yourself, "
            "and put it in the directory hub/checkpoints of TORCH_HOME (~/.cache/torch)."
        ) from error


def is_hub(arch: str | None) -> bool:
    """Return whether `arch` starts with `timm:`, `hf:` or `torchvision:`."""
    return ":" in (arch or "") and str(arch).partition(":")[0] in _PACKAGES


def get_library_name(arch: str) -> str:
    """Return the name of the package that builds the hub model `arch`."""
    return _PACKAGES[arch.partition(":")[0]]


def get_library_version(arch: str) -> str:
    """Return the version of the package that builds the hub model `arch`."""
    return version(get_library_name(arch))


def build_hub(
    arch: str, num_classes: int | None = None, size: int | None = None, config: Record | None = None
) -> tuple[nn.Module, Record]:
    """Return the hub model `arch` and its record.

    Args:
        arch: The model's name, with its hub prefix.
        num_classes: If given, the weights are random instead of the published ones.
        size: The input size, if it is not the published one.
        config: A record's `hub_config`, with which nothing is downloaded.
    """
    hub, _, name = arch.partition(":")
    try:
        import_module(package := _PACKAGES[hub])
    except ImportError as error:
        raise UserError(f"{arch} needs the {package} package: pip install {package}.") from error
    try:
        if hub == "timm":
            network, record = _build_timm_model(name, num_classes, size, config)
        elif hub == "hf":
            network, record = build_transformers_model(name, num_classes, size, config)
        else:
            network, record = _build_torchvision_model(name, num_classes, size)
    except UserError:
        raise
    except Exception as error:  # an unknown name, or any hub error
        raise UserError(f"Cannot load {arch}: {get_first_line(error)}") from error
    return network.eval(), record | {"arch": arch, "published": num_classes is None}


def _build_timm_model(
    name: str, num_classes: int | None, input_size: int | None, hub_config: Record | None
) -> tuple[nn.Module, Record]:
    import timm
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    record: Record = {}
    arguments: Record = {"num_classes": num_classes}
    source, location = (None, name) if hub_config else timm.models.parse_model_name(name)
    if hub_config:
        name, arguments = hub_config["architecture"], hub_config["model_args"] | arguments
        # Source prefixes, and some arguments of `create_model`, read files or the hub.
        validate_choices("timm model", [name], timm.list_models())
        arguments = {k: v for k, v in arguments.items() if not k.startswith(("pretr", "checkp"))}
        has_fixed_size = hub_config["fixed_input_size"]
    elif source:
        load_config = (
            load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        )
        pretrained_config, architecture, model_args = load_config(location)
        has_fixed_size = pretrained_config.get("fixed_input_size", False)
        record["hub_config"] = {
            "architecture": architecture,
            "model_args": model_args,
            "fixed_input_size": has_fixed_size,
        }
        class_names = pretrained_config.get("label_names")
        if num_classes is None and isinstance(class_names, list) and len(class_names) > 1:
            record["classes"] = [str(label) for label in class_names]
    else:
        has_fixed_size = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    if input_size and has_fixed_size:  # timm then resamples the position embedding
        arguments["img_size"] = input_size
    network = timm.create_model(name, num_classes is None, **arguments)
    return network, record | get_timm_preprocessing(network, {})


def get_timm_preprocessing(network: nn.Module, training_arguments: Record) -> Record:
    """Return `framing` and `normalisation`: timm's defaults, overridden by its script's flags."""
    import timm

    data_config = timm.data.resolve_model_data_config(network, training_arguments)
    image_size, squash = data_config["input_size"][-1], data_config["crop_mode"] == "squash"
    pre_size = max(image_size, int(image_size / data_config["crop_pct"]))
    resize_crop = ResizeCrop(pre_size, image_size, data_config["interpolation"], squash=squash)
    return {
        "framing": asdict(resize_crop),
        "normalisation": {"mean": data_config["mean"], "std": data_config["std"]},
    }


def _build_torchvision_model(
    name: str, num_classes: int | None, input_size: int | None
) -> tuple[nn.Module, Record]:
    from torchvision import models

    name, _, tag = name.partition("@")
    validate_choices("torchvision classifier", [name], models.list_models(models))
    available_weights = models.get_model_weights(name).__members__
    validate_choices(f"weights of {name}", [tag := tag.upper() or "DEFAULT"], available_weights)
    weights = available_weights[tag]
    record = get_weights_preprocessing(weights)
    arguments: Record = {"num_classes": num_classes or len(weights.meta["categories"])}
    if name.startswith("vit_"):
        arguments["image_size"] = input_size or record["framing"]["image_size"]
    if name in ("googlenet", "inception_v3"):  # as torchvision builds them for their weights
        arguments |= {"transform_input": True, "init_weights": False}
        arguments["aux_logits"] = name == "inception_v3"
    network = models.get_model(name, **arguments)
    if num_classes is not None:
        return network, record
    # torchvision's own loader would unpickle the file without restrictions.
    state = download_weights(weights)
    if name == "googlenet":
        state = {key: value for key, value in state.items() if not key.startswith("aux")}
    if name.startswith("vit_"):
        interpolate_embeddings = models.vision_transformer.interpolate_embeddings
        state = interpolate_embeddings(network.image_size, network.patch_size, state)
    network.load_state_dict(rename_keys(network, state))
    return network, record | {"weights": str(weights)}


def check_patches(network: nn.Module, size: int) -> None:
    """Reject an input `size` at which a transformer would drop the pixels of a partial patch."""
    stem = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
    if stem and stem.kernel_size == stem.stride and size % (patch_size := stem.stride[0]):
        raise UserError(
            f"The network cuts images into patches of {patch_size} px, and {size} is not a "
            f"multiple of that. Give --input-size {max(1, round(size / patch_size)) * patch_size}."
        )
