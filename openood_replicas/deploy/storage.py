"""The file of a saved detector: safetensors, with the settings as JSON in the header."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..backbones.extra import assemble_extra_model
from ..backbones.heads import replace_head
from ..backbones.model import Model, get_code_identifier
from ..data.preprocessing import Normalization, ResizeCrop
from ..detectors.base import DETECTORS
from ..detectors.fusion import Fusion
from ..detectors.known_bad import KnownBad
from ..device import choose_device
from ..engine.cache import compute_checksum
from ..engine.scoring import Candidate
from ..errors import UserError, validate_choices
from ..networks.base import list_architectures
from ..networks.checkpoint import create_network_from_weights, load_weights_strictly
from ..networks.copies import copy_for_inference
from ..networks.frozen import FrozenClassifier, join_heads
from ..networks.hub import build_hub, is_hub
from ..networks.loading import build_external_network
from ..replicas.recipe import load_recipe
from ..replicas.sampler import ReplicaSpec, Sampler
from .calibration import StoppingRule
from .reference_images import ReferenceImages
from .scorer import Scorer

# Version 2 added `pixel_range` and `pixel_rules`. Version 3 added `group_count`, `group_pattern`,
# the extra backbone and the known-bad detector.
FORMAT_VERSION = 3
_REFERENCE_TENSORS = ("features", "labels", "jpegs", "ends")


@dataclass(repr=False)
class DetectorState:
    """Everything that a detector's file stores."""

    scorer: Scorer
    calibration_scores: dict[str, Tensor]  # sorted, by precision
    false_alarm_rate: float
    classes: list[int | str]
    reference_images: ReferenceImages | None = None
    seen_hashes: Tensor | None = None  # the pixel hashes of the training and validation images
    reference_features: dict[str, Tensor] = field(default_factory=dict)  # by low precision
    group_count: float | None = None  # the effective count of calibration groups
    group_pattern: str | None = None  # the regular expression that defined them


def encode_detector(state: DetectorState) -> bytes:
    """Return the content of the file for `state`."""
    scorer, reference_images = state.scorer, state.reference_images
    model, detector, replicas = scorer.model, scorer.candidate.detector, scorer.candidate.spec
    settings = {
        "model": model.to_record() | {"recipe": replicas.sampler.recipe.to_dict()},
        "head": _get_head_type(model),
        "own_code": not get_code_identifier(model.network, model.arch),
        "detector": detector.name,
        "arguments": detector.get_hyperparameters(),
        "replicas": replicas.count,
        "reduce": replicas.reduce,
        "sampling": replicas.sampler.sampling,
        "seed": replicas.sampler.seed,
        "stopping_rule": scorer.stopping_rule and asdict(scorer.stopping_rule),
        "false_alarm_rate": state.false_alarm_rate,
        "classes": state.classes,
        "known_images": reference_images and reference_images.names,
        "group_count": state.group_count,
        "group_pattern": state.group_pattern,
        "extra_backbone": model.extra and _describe_extra_model(model.extra),
    }
    tensors = {f"network/{key}": value.clone() for key, value in model.network.state_dict().items()}
    tensors |= {f"state/{key}": value for key, value in detector.state.items()}
    if model.extra and (extra_detector := scorer.candidate.extra_detector):
        settings["extra_arguments"] = extra_detector.get_hyperparameters()
        weights = model.extra.network.state_dict()
        tensors |= {f"extra_network/{key}": value.clone() for key, value in weights.items()}
        tensors |= {f"extra_state/{key}": value for key, value in extra_detector.state.items()}
    if known_bad := scorer.candidate.known_bad_detector:
        tensors |= {f"known_bad/{key}": value for key, value in known_bad.state.items()}
    tensors["calibration"] = state.calibration_scores["fp32"]
    for precision, features in state.reference_features.items():
        tensors[f"calibration/{precision}"] = state.calibration_scores[precision]
        tensors[f"witness/{precision}"] = features
    if "int8" in state.reference_features:
        tensors |= {f"int8/{index}": tensor for index, tensor in enumerate(scorer.int8_tensors)}
    if reference_images:
        tensors |= {f"known/{key}": getattr(reference_images, key) for key in _REFERENCE_TENSORS}
    if state.seen_hashes is not None:
        tensors["seen"] = state.seen_hashes
    tensors = {key: tensors[key].cpu().contiguous() for key in sorted(tensors)}
    header = {"format_version": str(FORMAT_VERSION), "settings": json.dumps(settings)}
    header["crc"] = str(compute_checksum(list(tensors.values()), header["settings"]))
    return safetensors.torch.save(tensors, header)


def _describe_extra_model(extra: Model) -> dict[str, Any]:
    """Return the record that `assemble_extra_model` takes."""
    return {
        "arch": extra.arch,
        "input_size": extra.notes["input_size"],
        "normalisation": asdict(extra.normalization),
        "hub_config": extra.hub_config,
    }


def _get_head_type(model: Model) -> str:
    """Return "own", "probe", or "joined" for the two heads of a distilled model as one."""
    if not isinstance(model.network, FrozenClassifier):
        return "own"
    return "probe" if model.notes.get("head") == "probe" else "joined"


def read_detector(path: Path, device: str | None, arch: str | nn.Module | None) -> DetectorState:
    """Read a file of any format version. The scorer's precision is fp32."""
    settings, tensors = _read_file(path)
    record, torch_device = settings["model"], choose_device(device)
    model = Model(
        network=_build_network(settings, _select_prefix(tensors, "network/"), arch, path),
        arch=record["arch"],
        resize_crop=ResizeCrop.from_record(record["framing"]),
        normalization=Normalization(**record["normalisation"]),
        recipe=record["recipe"],
        layers=record["layers"],
        notes={"head": settings.get("head")},
        hub_config=record.get("hub_config"),
    )
    if model.layers is None and model.arch.startswith("hf:"):
        model.layers = ()  # Some of these had no default stages when version 2 was written.
    if len(settings["classes"]) == 1:  # Before version 3, one logit was not read as two classes.
        model.network = copy_for_inference(model.network)
        model.network.keeps_single_logit = True  # type: ignore[assignment]
    validate_choices("detector", [settings["detector"]], DETECTORS)
    state = _migrate_fusion(settings, _select_prefix(tensors, "state/"))
    detector = DETECTORS[settings["detector"]](**settings["arguments"])
    detector.state = _move_to_device(state, torch_device)
    extra_detector = known_bad = None
    if known_bad_state := _select_prefix(tensors, "known_bad/"):
        known_bad = KnownBad()
        known_bad.state = _move_to_device(known_bad_state, torch_device)
    if extra_record := settings.get("extra_backbone"):
        weights = _select_prefix(tensors, "extra_network/")
        model.extra = _build_extra_model(extra_record, weights, model, path)
        detector.extra_backbone = model.extra.arch
        extra_detector = Fusion(**settings["extra_arguments"])
        extra_state = _select_prefix(tensors, "extra_state/")
        extra_detector.state = _move_to_device(extra_state, torch_device)
    sampler = Sampler(load_recipe(dict(record["recipe"])), settings["sampling"], settings["seed"])
    replicas = ReplicaSpec(sampler, settings["replicas"], settings["reduce"])
    candidate = Candidate(detector, {}, replicas, None, extra_detector, known_bad)
    scorer = Scorer(model, candidate, torch_device)
    scorer.int8_tensors = list(_select_prefix(tensors, "int8/").values())
    if settings["stopping_rule"]:
        scorer.stopping_rule = StoppingRule(**settings["stopping_rule"])
    reference_images = None
    if names := settings.get("known_images"):
        reference_images = ReferenceImages(**_select_prefix(tensors, "known/"), names=names)
    low_precision_scores = _select_prefix(tensors, "calibration/")
    return DetectorState(
        scorer=scorer,
        calibration_scores={"fp32": tensors["calibration"]} | low_precision_scores,
        false_alarm_rate=settings["false_alarm_rate"],
        classes=settings["classes"],
        reference_images=reference_images,
        seen_hashes=tensors.get("seen"),
        reference_features=_select_prefix(tensors, "witness/"),
        group_count=settings.get("group_count"),
        group_pattern=settings.get("group_pattern"),
    )


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings and the tensors, after checking the version and the checksum."""
    if not path.is_file():
        raise UserError(f"The detector {path} does not exist.")
    invalid_message = f"{path} is damaged, or is not a detector that `fit` saved."
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            # A clone has the memory alignment of the fitted tensor, which affects rounding.
            tensors = {key: file.get_tensor(key).clone() for key in sorted(file.keys())}
    except safetensors.SafetensorError as error:
        raise UserError(invalid_message) from error
    version = header.get("format_version", "1")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise UserError(
            f"{path} is from a newer release: its format version is {version}, and this one reads "
            f"up to {FORMAT_VERSION}. Upgrade the package."
        )
    checksum = compute_checksum(list(tensors.values()), header.get("settings", ""))
    if header.get("crc") != str(checksum):
        raise UserError(invalid_message)
    return json.loads(header["settings"]), tensors


def _build_network(
    settings: dict[str, Any], weights: dict[str, Tensor], arch: str | nn.Module | None, path: Path
) -> nn.Module:
    record, head, class_count = settings["model"], settings.get("head"), len(settings["classes"])
    name, size, config = record["arch"], record["framing"]["image_size"], record.get("hub_config")
    network: nn.Module
    if isinstance(arch, nn.Module):
        network = arch
    elif arch is None and name in list_architectures() and not settings["own_code"]:
        if head != "probe":
            return create_network_from_weights(weights, name, path, record["temperature"])
        unprefixed = {key.removeprefix("backbone."): value for key, value in weights.items()}
        network = create_network_from_weights(unprefixed, name.removesuffix("_cosine"), path)
    elif arch in (None, name) and _builds_offline(record) and not settings["own_code"]:
        network = build_hub(name, class_count, size, config)[0]
    elif arch:
        network = build_external_network(arch, class_count, size)[0]
    else:
        raise UserError(
            f"{path} contains weights for the custom network {name}. "
            "Pass it, with any hooks that it had, as --arch."
        )
    if head == "joined":
        network = join_heads(network)
    if head == "probe":
        network = replace_head(network, size, class_count)
    load_weights_strictly(network, weights, name, path)
    return network


def _builds_offline(record: dict[str, Any]) -> bool:
    """Return whether `record` is a hub model that builds without reading the hub or a file."""
    is_registered = re.fullmatch(r"timm:[\w.]+|torchvision:[\w@]+", record["arch"])
    return is_hub(record["arch"]) and bool(record.get("hub_config") or is_registered)


def _build_extra_model(
    record: dict[str, Any], weights: dict[str, Tensor], classifier: Model, path: Path
) -> Model:
    name, class_count = record["arch"], len(weights["fc.bias"])
    if not _builds_offline(record):
        raise UserError(f"{path} has the extra backbone {name}, which cannot be built offline.")
    network = build_hub(name, class_count, record["input_size"], record["hub_config"])[0]
    extra = assemble_extra_model(network, record, classifier, class_count)
    load_weights_strictly(extra.network, weights, name, path)
    return extra


def _migrate_fusion(settings: dict[str, Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rewrite a version 1 fusion, z(knn) + z(ebo) + z(cod), in `settings`, and return its state."""
    if settings["detector"] != "fusion" or "terms" in settings["arguments"]:
        return state
    neighbor_count = min(50, max(1, len(state["bank"]) // len(settings["classes"]) // 10))
    terms = [{"score": "knn", "K": neighbor_count}, {"score": "ebo"}, {"score": "cod"}]
    settings["arguments"] = {"terms": terms}
    prefixes = {"bank": "0/", "centre": "", "spread": ""}
    return {prefixes.get(key, "2/") + key: value for key, value in state.items()}


def _select_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix`, keyed without it."""
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def _move_to_device(state: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """MPS has no float64, so such tensors stay on the CPU."""
    is_mps = device.type == "mps"
    return {
        key: tensor if is_mps and tensor.dtype == torch.float64 else tensor.to(device)
        for key, tensor in state.items()
    }
