"""This package's architectures and training records in OpenOOD's pipelines and Evaluator."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ..config.yaml_files import parse_default_marker
from ..data.preprocessing import Normalization
from ..errors import UserError
from ..networks.base import build_network, list_architectures
from ..networks.checkpoint import read_checkpoint_file, read_record, write_record
from ..networks.loading import LoadOptions, Record, load_network
from . import workarounds
from .importer import patch_function, patch_method
from .loaders import find_normalization

_OPENOOD_ARCHITECTURES = ("resnet18_32x32", "resnet18_224x224", "resnet50")
# OpenOOD's scripts build their own networks, so the launcher stores the training record here.
script_record: Record = {}


def install_networks() -> None:
    """Patch OpenOOD to build this package's architectures and to write their training records."""
    from openood import postprocessors
    from openood.networks.utils import get_network
    from openood.recorders.utils import get_recorder

    patch_function(get_network, _create_network)
    patch_function(get_recorder, _create_recorder)
    for name in workarounds.WRONG_ON_COSINE:
        if hasattr(postprocessors, name):
            patch_method(getattr(postprocessors, name), "setup", _check_head_and_set_up)


def check_preprocessing(record: Record, preprocessor: Any, hint: str) -> None:
    """Raise a `UserError`, ending in `hint`, if `preprocessor` contradicts the training record."""
    if "framing" not in record:
        return
    expected_size = record["framing"]["image_size"]
    expected = Normalization(**record["normalisation"])
    actual_size = preprocessor(Image.new("RGB", (expected_size, expected_size))).shape[-1]
    actual = find_normalization(preprocessor) or expected
    difference = np.subtract([actual.mean, actual.std], [expected.mean, expected.std])
    if actual_size != expected_size or np.abs(difference).max() > 1e-3:
        raise UserError(
            f"The network was trained at {expected_size} px with mean {expected.mean} and std "
            f"{expected.std}, but would get {actual_size} px, mean {actual.mean} and std "
            f"{actual.std}.\n{hint}"
        )


def enable_checkpoint_loading(config: Any) -> None:
    """Set `network.pretrained` in a test pipeline, whatever the order of its YAML files.

    A network file that follows the pipeline's file resets it to False, and OpenOOD would then
    evaluate random weights. An explicit `--network.pretrained` is respected.
    """
    network = config.get("network", {})
    if (
        not config.get("pipeline", {}).get("name", "").startswith(("test_", "feat_extract"))
        or network.get("pretrained")
        or network.get("backbone", {}).get("pretrained")
        or any(argument.partition("=")[0] == "--network.pretrained" for argument in sys.argv)
    ):
        return
    checkpoint = network.get("checkpoint")
    if Path(str(checkpoint)).is_file():
        network.pretrained = True
    elif network.get("name") in list_architectures():
        raise UserError(
            f"network.checkpoint must name an existing file, got {checkpoint}. "
            "To evaluate random weights, add --network.pretrained False."
        )


def _check_head_and_set_up(
    original: Any, postprocessor: Any, net: Any, *args: Any, **kwargs: Any
) -> Any:
    workarounds.check_head(postprocessor, net)
    return original(postprocessor, net, *args, **kwargs)


def _can_openood_build(config: Any) -> bool:
    """OpenOOD has one width, and silently skips the checkpoint keys that do not match."""
    if config.name not in _OPENOOD_ARCHITECTURES or config.get("width"):
        return False
    if not config.pretrained:
        return True
    if config.checkpoint.endswith(".safetensors"):
        return False
    weights = read_checkpoint_file(Path(config.checkpoint))
    head_keys = {key for key, value in weights.items() if getattr(value, "ndim", 0) == 2}
    has_linear_head = head_keys == {"fc.weight"} and "fc.bias" in weights
    has_default_width = getattr(weights.get("conv1.weight"), "shape", ())[:2] == (64, 3)
    return has_default_width and (has_linear_head or not head_keys)


def _create_network(original: Any, config: Any) -> Any:
    from openood.utils import comm

    if config.name not in list_architectures():
        return original(config)
    checkpoint = Path(config.checkpoint) if config.pretrained else None
    if _can_openood_build(config):
        net = original(config)
    else:
        temperature = parse_default_marker(config.get("temperature"))
        if checkpoint:
            options = LoadOptions(temperature=temperature)
            net = load_network(checkpoint, config.name, config.num_classes, options)[0].train()
        else:
            net = build_network(config.name, config.num_classes, config.get("width"), temperature)
        net = net.cuda() if config.num_gpus else net
        if config.num_gpus > 1:
            net = nn.parallel.DistributedDataParallel(net, device_ids=[comm.get_local_rank()])
        torch.backends.cudnn.benchmark = True
    net.training_record = read_record(checkpoint) if checkpoint else {}
    return net


def _create_recorder(original: Any, config: Any) -> Any:
    """Also record the settings that neither the weights nor OpenOOD's defaults determine."""
    network = config.network
    record: Record = {}
    if network.name in list_architectures() and network.name.endswith("_cosine"):
        record["arch"] = network.name
        record["temperature"] = parse_default_marker(network.get("temperature"))
    if config.dataset.get("train", {}).get("dataset_class") == "BenchmarkDataset":
        record["id_data"] = config.dataset.train.imglist_pth.partition("/")[0]
        record["recipe"] = "crop_flip" if config.preprocessor.name == "base" else None
    if record:
        write_record(Path(config.output_dir, "best.ckpt"), record)
    return original(config)
