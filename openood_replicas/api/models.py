"""The networks that a job names, each with its preprocessing, its head and its class order."""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..backbones.heads import is_headless
from ..backbones.model import Model, Record, assemble_model
from ..backbones.torch_backbone import TorchBackbone
from ..config.postprocessors import MethodConfig
from ..config.resolver import RunConfig
from ..config.yaml_files import merge_configs
from ..data.benchmark import Benchmark
from ..data.class_order import check_class_order, is_at_chance, match_class_names
from ..data.images import ImageSet, iter_pixel_batches
from ..device import choose_device
from ..errors import UserError
from ..networks.checkpoint import read_weights
from ..networks.frozen import join_heads
from ..networks.hub import check_patches, is_hub, load_published
from ..networks.huggingface import attach_zero_shot_head
from ..networks.loading import LoadOptions, load_network
from ..plugin import workarounds
from ..plugin.evaluator import require_openood
from .methods import is_openood

_ACCURACY_SAMPLE_SIZE = 200


def load_model(
    config: RunConfig, methods: list[MethodConfig], checkpoint: Path | None, benchmark: Benchmark
) -> tuple[Model, str]:
    """Return the model, and the reason why it needs a linear probe, which is empty if it does not.

    The labels of `benchmark` are renumbered if the network names its classes in another order.
    For a zero-shot head, the entries of `methods` that are `mcm` get its logit scale.
    """
    if config.head == "zero-shot":
        return _load_zero_shot_model(config, methods, checkpoint, benchmark), ""
    if config.is_explicit("prompt"):
        raise UserError(f"--prompt needs --head zero-shot, got --head {config.head}.")
    special_network = _find_special_network(config, methods, checkpoint)
    network, record = load_job_network(config, checkpoint, benchmark, special_network)
    model = assemble_model(network, record, benchmark, config)
    if is_hub(model.arch):
        check_patches(network, model.resize_crop.image_size)
    model.notes["recipe_is_guess"] = model.config.is_recipe_guessed
    if not special_network and (reason := _find_probe_reason(model, benchmark)):
        return model, reason
    if special_network in (None, "ASCOODNet") and model.num_classes == benchmark.num_classes:
        return model, _match_classes(model, benchmark)
    return model, ""


def _load_zero_shot_model(
    config: RunConfig, methods: list[MethodConfig], checkpoint: Path | None, benchmark: Benchmark
) -> Model:
    has_other_weights = checkpoint or config.tvs_pretrained or config.network is not None
    if has_other_weights or not (config.arch or "").startswith("hf:"):
        raise UserError("--head zero-shot needs CLIP or SigLIP as --arch hf:NAME, and no weights.")
    if name := _find_special_network(config, methods, checkpoint):
        raise UserError(f"{name} has a head of its own, so it takes no --head zero-shot.")
    if not config.prompt or not all("{}" in prompt for prompt in config.prompt):
        raise UserError(f"Each --prompt needs {{}} for the class name, got {config.prompt}.")
    names = _get_readable_class_names(benchmark)
    texts = [[prompt.replace("{}", name) for prompt in config.prompt] for name in names]
    network, record = attach_zero_shot_head(*load_job_network(config, None, benchmark), texts)
    model = assemble_model(network, record, benchmark, config)
    check_patches(network, model.resize_crop.image_size)
    model.notes["recipe_is_guess"] = model.config.is_recipe_guessed
    model.notes |= {"prompts": config.prompt, "prompt_classes": names}
    defaults = {"postprocessor_args": {"logit_scale": record["logit_scale"]}}
    for index, method in enumerate(methods):
        if method.name == "mcm":
            methods[index] = replace(method, section=merge_configs(defaults, method.section))
    return model


def _get_readable_class_names(benchmark: Benchmark) -> list[str]:
    """Return the text that stands for each class in a prompt."""
    if len(benchmark.classes or ()) != benchmark.num_classes or benchmark.num_classes < 2:
        raise UserError(
            f"--head zero-shot needs a name for each of at least 2 classes, and {benchmark.name} "
            f"has {benchmark.num_classes} classes. Add --classes, in the order of the labels."
        )
    names = []
    for name in benchmark.classes or ():
        if name not in benchmark.class_texts and re.fullmatch(r"n\d{8}|(unnamed_)?\d+", name):
            raise UserError(
                f"--head zero-shot needs readable class names, got '{name}'. Give one for each "
                f"class, as in --classes '{name}=golden retriever' ..."
            )
        names.append(benchmark.class_texts.get(name) or name.replace("_", " "))
    return names


def _find_special_network(
    config: RunConfig, methods: list[MethodConfig], checkpoint: Path | None
) -> str | None:
    """Return the name of the layers that one of OpenOOD's methods adds to a network in training."""
    method_names = {method.name for method in methods}
    names = [x.name for x in methods if is_openood(x) and x.name in workarounds.SPECIAL_NETWORKS]
    if checkpoint and ":" not in (config.arch or "") and not names and "mds" in method_names:
        keys = read_weights(checkpoint, config.weights).keys()
        if {"backbone.conv1.weight", "head.2.weight"} <= keys:
            names = ["palm"]
    if names and len(method_names) > 1:
        raise UserError(f"{names[0]} has a network of its own, so run it by itself.")
    if names and config.wrapper_net:
        raise UserError(f"{names[0]} has a network of its own, so it takes no --wrapper-net.")
    name = names[0] if names else config.wrapper_net
    if name and config.head == "probe":
        raise UserError(f"{name} has a head of its own, so it takes no probe.")
    if name:
        require_openood()
    return name


def load_job_network(
    config: RunConfig,
    checkpoint: Path | None,
    benchmark: Benchmark,
    special_network: str | None = None,
) -> tuple[nn.Module, Record]:
    """Return the network that `config` names, and its record."""
    if config.network is not None:
        return join_heads(config.network), getattr(config.network, "training_record", {})
    if config.tvs_pretrained:
        return load_published(config.arch or "resnet50", config.tvs_version)
    config, class_count = config.with_layers(*benchmark.get_config_layers()), benchmark.num_classes
    wrap = partial(workarounds.build_special_network, special_network or "", class_count)
    options = LoadOptions(
        temperature=config.temperature,
        wrap=wrap if special_network else None,
        state_dict_key=config.weights,
        input_size=config.input_size
        or (config.image_size if config.is_explicit("image_size") else None),
        infer_class_count=config.head == "probe",
    )
    return load_network(checkpoint, config.arch, class_count, options)


def _find_probe_reason(model: Model, benchmark: Benchmark) -> str:
    head, expected = model.config.head, benchmark.num_classes
    if head == "probe":
        return "--head probe asks for a linear probe"
    if is_headless(model.network, model.resize_crop.image_size, expected):
        if head == "own":
            raise UserError("The network has no linear head. Omit --head own, for a probe.")
        return "The network has no head, so it gets a linear probe"
    if model.num_classes == expected:
        return ""
    counts = f"The network has {model.num_classes} classes, and {benchmark.name} has {expected}"
    if not model.is_published:
        raise UserError(
            f"{counts}. Check --id-data and the checkpoint. If a class has no images, name all of "
            "the network's in `classes:` or --classes.\nTo fit a new head, add --head probe."
        )
    if head != "own":
        return f"{counts}, so it gets a linear probe (--head own keeps its head)"
    logging.getLogger(__name__).warning(
        f"{counts}. Its features are valid, but ACC is only if the labels are the network's."
    )
    return ""


def _match_classes(model: Model, benchmark: Benchmark) -> str:
    """Number the classes as the network does. Return a probe's reason if it has other classes."""
    names = model.info.class_names
    sets = [images for images in (benchmark.val, benchmark.train, benchmark.test) if images]
    if not (benchmark.classes and sets) or model.config.is_explicit("classes"):
        return ""
    if names and len(match_class_names(benchmark.classes, names)) == len(names):
        benchmark.reorder_classes(names)
        return ""
    backbone = TorchBackbone(model.network, choose_device(model.config.device), "fp32", ())
    predict = partial(_predict_classes, model, backbone)
    if benchmark.alphabetical:
        check_class_order(sets, benchmark.classes[: model.num_classes], predict)
    if names and model.is_published and model.config.head == "auto":
        # The names may be synonyms, as ImageNet's are for its directories, so the accuracy decides.
        sample = sets[0].sample(_ACCURACY_SAMPLE_SIZE)
        if is_at_chance(predict(sample), sample.labels):
            return f"The network has other classes, such as '{names[0]}', so it gets a linear probe"
    return ""


def _predict_classes(model: Model, backbone: TorchBackbone, images: ImageSet) -> np.ndarray:
    batch_size = max(1, 2**22 // model.resize_crop.image_size**2)
    batches = iter_pixel_batches(
        images,
        model.resize_crop,
        batch_size,
        "checking the classes",
        worker_count=model.config.num_workers,
    )
    logits = [backbone(model.normalization(pixels)).logits for pixels in batches]
    return torch.cat(logits).argmax(1).cpu().numpy()
