"""Selection of a state_dict in a checkpoint, and matching of its keys to a network."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from torch import Tensor, nn

from ..errors import UserError, validate_choices
from .cosine import CosineHead

Weights = dict[str, Tensor]

_DEFAULT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(model|net)?(?![a-z])", re.IGNORECASE)
# Older checkpoints lack BatchNorm's counter, AveragedModel adds one, and inference reads neither.
_COUNTERS = ("num_batches_tracked", "n_averaged")
# AveragedModel's counter, and the heads of OpenOOD's CSINet and UDGNet that only training reads.
_TRAINING_ONLY = re.compile(
    r"(^|\.)(n_averaged$|(simclr_layer|shift_cls_layer|joint_distribution_layer|fc_aux)\.)"
)
# (part of a current key, old pattern, replacement) for torchvision's published ViTs and DenseNets.
_RENAMED_LAYERS = (
    (".mlp.3.", r"\.mlp\.linear_1\.", ".mlp.0."),
    (".mlp.3.", r"\.mlp\.linear_2\.", ".mlp.3."),
    (".denselayer1.norm1.", r"(denselayer\d+\.(?:norm|conv))\.([12]\.)", r"\1\2"),
)


def select_state_dict(content: dict[str, Any], key: str | None, origin: object) -> Weights:
    """Return the state_dict that `key` names in `content`, by default the non-averaged one."""
    nested = dict(_iter_state_dicts(content))
    if not nested:
        raise UserError(
            f"{origin} holds no state_dict. Save it with torch.save(model.state_dict())."
        )
    candidates: dict[str, Weights] = {}
    for name, weights in nested.items():
        candidates |= _split_averaged_weights(name, weights)
    if key is None:
        key = _select_default_key(list(candidates), origin)
        if len(candidates) == 1:
            return candidates[key]
    # `key` may also be a component of a name, or a prefix of the tensors' keys.
    named = nested | candidates
    matches = (
        {name: weights for name, weights in named.items() if name == key}
        or {name: weights for name, weights in named.items() if f".{key}." in f".{name}."}
        or {
            _join_keys(name, key): subset
            for name, weights in nested.items()
            if (subset := _filter_by_prefix(key.removeprefix(f"{name}."), weights))
        }
    )
    if len(matches) != 1:
        validate_choices(f"--weights for {origin}", [key], filter(None, matches or candidates))
    [(name, weights)] = matches.items()
    location = f"under {name!r}" if name else "at the top level"
    message = f"Using the weights {location} in {origin}."
    if other_names := ", ".join(f"'{other}'" for other in candidates if other not in (name, "")):
        message += f" It also holds {other_names}: choose with --weights KEY."
    logging.getLogger(__name__).warning(message)
    return weights


def _join_keys(outer: str, inner: str) -> str:
    return f"{outer}.{inner}".strip(".")


def _filter_by_prefix(prefix: str, weights: Weights) -> Weights:
    return {key: value for key, value in weights.items() if key.startswith(f"{prefix}.")}


def _iter_state_dicts(content: dict[Any, Any], name: str = "") -> Iterator[tuple[str, Weights]]:
    """Yield (name, dict of tensors). A dict without a matrix holds metrics, and is skipped."""
    if all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()):
        if any(value.ndim > 1 for value in content.values()):
            yield name, content
        return
    for key, value in content.items():
        if isinstance(key, str) and isinstance(value, dict):
            yield from _iter_state_dicts(value, _join_keys(name, key))


def _split_common_prefix(weights: Weights) -> tuple[str, set[str]]:
    keys = [key for key in weights if not key.endswith("n_averaged")]
    prefix = ".".join(commonprefix([key.split(".")[:-1] for key in keys]))  # noqa: RUF071
    return prefix, {key.removeprefix(f"{prefix}.") for key in keys}


def _split_averaged_weights(name: str, weights: Weights) -> dict[str, Weights]:
    """Separate a network from its average, which Lightning stores in the same state_dict."""
    for child in filter(_AVERAGED.search, dict.fromkeys(key.split(".")[0] for key in weights)):
        averaged = _filter_by_prefix(child, weights)
        remaining = {key: value for key, value in weights.items() if key not in averaged}
        prefix, keys = _split_common_prefix(remaining)
        if keys == _split_common_prefix(averaged)[1]:
            return {_join_keys(name, prefix): remaining, _join_keys(name, child): averaged}
    return {name: weights}


def _select_default_key(names: list[str], origin: object) -> str:
    candidates = [name for name in names if not _AVERAGED.search(name)] or names
    if len(candidates) == 1:
        return candidates[0]
    for key in _DEFAULT_KEYS:
        if len(matches := [name for name in candidates if name.split(".")[0] == key]) == 1:
            return matches[0]
    raise UserError(
        f"{origin} holds several state_dicts: {', '.join(names)}. Choose with --weights KEY."
    )


def rename_keys(network: nn.Module, weights: Weights) -> Weights:
    """Return `weights` without wrapper prefixes, and with `network`'s name for the head."""
    expected = network.state_dict().keys()
    if weights.keys() == expected:
        return weights
    weights = {k: v for k, v in weights.items() if k in expected or not _TRAINING_ONLY.search(k)}
    for marker, pattern, replacement in _RENAMED_LAYERS:
        if any(marker in key for key in expected):
            weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    prefixes = Counter(
        key[:start]
        for key in weights
        for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == "."))
        if key[start:] in expected
    )
    prefix = max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)), default="")
    stripped = {key.removeprefix(prefix): value for key, value in weights.items()}
    if len(stripped) < len(weights):  # two keys collide, so the match is ambiguous
        return weights
    head_name = find_head_name(network)
    unexpected_layers = {key.rpartition(".")[0] for key in stripped if key not in expected}
    if head_name and f"{head_name}.weight" not in stripped and len(unexpected_layers) == 1:
        layer = unexpected_layers.pop()
        if f"{layer}.weight" in stripped and stripped[f"{layer}.weight"].ndim == 2:
            new_keys = {f"{layer}.{name}": f"{head_name}.{name}" for name in ("weight", "bias")}
            return {new_keys.get(key, key): value for key, value in stripped.items()}
    return stripped


def find_head_name(network: nn.Module) -> str | None:
    """Return the name of the last linear or cosine layer of `network`."""
    names = [name for name, m in network.named_modules() if isinstance(m, nn.Linear | CosineHead)]
    return names[-1] if names else None


def list_key_mismatches(network: nn.Module, weights: Weights) -> list[str]:
    """Return a description of each unexpected or missing key of `weights`."""
    expected = network.state_dict()
    missing = [key for key in expected if key not in weights and not key.endswith(_COUNTERS)]
    return [
        *(f"'{key}' is not in the network" for key in weights if key not in expected),
        *(f"'{key}' is missing" for key in missing),
    ]


def list_shape_mismatches(network: nn.Module, weights: Weights) -> list[str]:
    """Return a description of each tensor of `weights` whose shape differs from `network`'s."""
    return [
        f"'{key}' has shape {tuple(weights[key].shape)}, not {tuple(value.shape)}"
        for key, value in network.state_dict().items()
        if not key.endswith(_COUNTERS) and weights[key].shape != value.shape
    ]


def adapt_input_channels(network: nn.Module, weights: Weights) -> None:
    """Reduce the first convolution of `network` to one input channel if `weights` has one."""
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d):
            saved = weights.get(f"{name}.weight")
            narrowed = module.weight.detach()[:, :1]
            if module.weight.shape[1] == 3 and saved is not None and saved.shape == narrowed.shape:
                module.in_channels = 1
                module.weight = nn.Parameter(narrowed.clone(), module.weight.requires_grad)
            return
