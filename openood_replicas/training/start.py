"""The model that training starts from, and the module that fine-tunes its last stage."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..backbones.model import Model, assemble_model
from ..backbones.torch_backbone import fold_batch_norms, replace_relu_modules
from ..config.resolver import create_argument_layer, resolve_config
from ..data.benchmark import Benchmark
from ..device import create_autocast, get_default_batch_size, map_in_threads
from ..errors import UserError
from ..networks.base import Network, build_network
from ..networks.checkpoint import Weights, load_weights_strictly
from ..networks.copies import copy_for_inference
from ..networks.loading import Record, build_external_network, load_network
from ..replicas.recipe import load_recipe
from .settings import TrainingSettings


class FineTuningModule(nn.Module):
    """Runs the frozen early stages of `network` in an optimized copy, and trains the rest."""

    def __init__(self, network: Network, precision: str) -> None:
        super().__init__()
        self.network, self.precision = network, precision
        self.frozen: list[Network] = []  # in a list, so that it is no submodule

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.frozen:
            with torch.no_grad(), create_autocast(inputs.device, "fp32"):
                frozen = replace_relu_modules(copy_for_inference(self.network))
                self.frozen.append(fold_batch_norms(frozen, inputs[:2]).requires_grad_(False))
        size = get_default_batch_size(inputs.device, *inputs.shape[2:])
        early = torch.cat(map_in_threads(self._run_early_stages, inputs, size))
        return self.network.classify_feature_map(self.network.get_stages()[-1](early))[0]

    def _run_early_stages(self, batch: Tensor, worker: int) -> Tensor:
        with create_autocast(batch.device, self.precision):  # autocast is thread-local
            return self.frozen[0].intermediate_forward(batch, len(self.network.early_stages))


def create_initial_model(settings: TrainingSettings, benchmark: Benchmark) -> Model:
    """Return the initial model. Other weights keep their head, if it fits, unless fine-tuning."""
    record: Record = {}
    backbone, width, temperature = {}, settings.width, settings.temperature
    if settings.start_from and settings.start_from.startswith("timm:"):
        source, record = build_external_network(settings.start_from, None)
        backbone, record = source.state_dict(), {"normalisation": record["normalisation"]}
    elif settings.start_from:
        source, record = load_network(Path(settings.start_from), None, benchmark.num_classes)
        assert isinstance(source, Network)
        if width not in (None, source.width):
            raise UserError(f"{settings.start_from} has width {source.width}, not {width}.")
        backbone, width = source.state_dict(), source.width
        same_head = (source.arch, len(source.fc.weight)) == (settings.arch, benchmark.num_classes)
        if same_head and temperature is None:
            temperature = record.get("temperature")
        record = record if settings.finetune else {"normalisation": record.get("normalisation")}
    torch.manual_seed(settings.seed)
    network = build_network(settings.arch, benchmark.num_classes, width, temperature)
    if backbone:
        if settings.finetune or _get_shapes(backbone) != _get_shapes(network.state_dict()):
            backbone = _replace_head_weights(network, backbone)
        load_weights_strictly(network, backbone, settings.arch, settings.start_from)
    if settings.finetune:
        network.requires_grad_(False)
        for name in (*network.last_stage, "fc"):
            network.get_submodule(name).requires_grad_(True)
    record |= {"arch": settings.arch}
    arguments = create_argument_layer(
        mean=settings.mean, std=settings.std, pixel_range=settings.pixel_range
    )
    model = assemble_model(network, record, benchmark, resolve_config(arguments))
    model.recipe = load_recipe(settings.augment or model.recipe).to_dict()
    if "steps" not in model.recipe:
        raise UserError("Training takes a recipe in YAML, since it is recorded with the weights.")
    return model


def _get_shapes(weights: Weights) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in weights.items()}


def _replace_head_weights(network: Network, source: Weights) -> Weights:
    def is_head(key: str) -> bool:
        return key.startswith(("fc.", "classifier.", "head.", "heads."))

    state = network.state_dict()
    keys = [key for key in state if not is_head(key)]
    backbone = {key: value for key, value in source.items() if not is_head(key)}
    # timm's MobileNetV2 has torchvision's layers in the same order, under other names.
    if [state[key].shape for key in keys] == [value.shape for value in backbone.values()]:
        backbone = dict(zip(keys, backbone.values(), strict=True))
    return backbone | {key: value for key, value in state.items() if is_head(key)}
