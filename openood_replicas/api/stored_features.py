"""Arrays from `extract` or from any other program, as sets with labels and a head."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..adapters.postprocessor_adapter import FitContext
from ..backbones.probe import select_probe_rows
from ..data.benchmark import SET_GROUPS, SINGLE_SETS
from ..data.feature_files import (
    Arrays,
    as_array,
    as_numbers,
    check_consistent_arrays,
    is_ood,
    validate_feature_set,
)
from ..data.images import OOD_LABEL
from ..engine.arrays import ArraySource
from ..errors import UserError, validate_choices
from ..networks.cosine import CosineHead
from ..plugin.protocol import register_dataset
from .linear_probe import fit_and_log_probe


@dataclass
class Features:
    """The stored sets of one network, by name."""

    sets: dict[str, ArraySource]
    class_count: int
    classes: list[str] | None = None  # the original labels, where they are not 0, 1, 2 and so on
    notes: dict[str, Any] = field(default_factory=dict)  # for a result's provenance

    @property
    def first_set(self) -> ArraySource:
        """A set that stands for all, since they have the same arrays and the same head."""
        return next(iter(self.sets.values()))

    @property
    def has_logits(self) -> bool:
        """Whether logits are stored, or a head gives them."""
        return "logits" in self.first_set.arrays or self.first_set.head is not None

    def add_probe(self) -> None:
        """Fit a linear probe as the head, if there are no logits and `train` has classes."""
        train = self.sets.get("train")
        if self.has_logits or not train or not 1 < self.class_count < len(train):
            return
        sample = train.select_rows(select_probe_rows(train.labels[train.rows]))
        labels = train.labels[sample.rows]
        probe, metadata = fit_and_log_probe(
            sample.read_tensor("features"), labels, self.class_count
        )
        head = read_head({"weight": probe.weight, "bias": probe.bias}).to(train.device)
        self.sets = {name: replace(rows, head=head) for name, rows in self.sets.items()}
        self.notes = {"head": "probe", "probe": metadata}

    def create_context(self, batch_size: int = 200) -> FitContext:
        """Return the context that methods on these features are built in."""
        arrays = self.first_set.arrays
        return FitContext(
            dataset=register_dataset("features", self.class_count, None),
            head=self.first_set.head,
            feature_size=arrays["features"].shape[1] if "features" in arrays else None,
            has_logits=self.has_logits,
            device=self.first_set.device,
            batch_size=batch_size,
        )


def load_features(
    sources: Mapping[str, Any], device: torch.device, is_extracted: bool = False
) -> Features:
    """Validate the arrays `sources`. With `is_extracted`, the head is the network's own."""
    head = None if sources.get("head") is None else read_head(sources["head"]).to(device)
    arrays = {
        name: validate_feature_set(name, content)
        for name, content in _flatten_groups(sources).items()
    }
    if not arrays:
        raise UserError("There are no sets among the features. The minimum is test and far/NAME.")
    check_consistent_arrays(arrays)
    first = next(iter(arrays.values()))
    width = first["logits"].shape[1] if "logits" in first else head and len(head.weight)
    values = None if width else _find_class_values(arrays)
    sets = {}
    for name, content in arrays.items():
        labels = _encode_labels(name, content, width, values, is_extracted)
        sets[name] = ArraySource(name, content, np.arange(len(labels)), labels, head, device)
    features = Features(sets, width or (1 if values is None else len(values)))
    if values is not None and values.tolist() != list(range(len(values))):
        features.classes = [str(value) for value in values]
    if head and not is_extracted:
        _check_head(head, features.first_set)
    return features


def _flatten_groups(sources: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sets by `train` or `far/NAME`. A group may hold sets by name, or be one set."""
    sets = {}
    for key, content in sources.items():
        group, _, member = str(key).partition("/")
        validate_choices(
            "set of features",
            [group if group in SET_GROUPS else key],
            [*SINGLE_SETS, *SET_GROUPS, "head"],
        )
        if key == "head" or content is None:
            continue
        if group in SINGLE_SETS or member:
            sets[key] = content
        elif isinstance(content, Mapping) and not content.keys() & {"features", "logits"}:
            sets |= {f"{group}/{name}": arrays for name, arrays in content.items()}
        else:
            sets[f"{group}/{group}"] = content
    order = [*SINGLE_SETS, *SET_GROUPS]
    return dict(sorted(sets.items(), key=lambda item: order.index(item[0].partition("/")[0])))


def _find_class_values(arrays: Mapping[str, Arrays]) -> np.ndarray | None:
    """Return the sorted training labels, which are the classes if no logits give an order."""
    labels = arrays.get("train", {}).get("labels")
    if labels is None:
        return None
    if labels.dtype.kind in "fi" and not (labels >= 0).all():
        raise UserError("The labels of train must not be negative or NaN. Leave those images out.")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise UserError("The labels of train must be whole numbers or names.")
    return np.unique(labels)


def _encode_labels(
    name: str, arrays: Arrays, width: int | None, values: np.ndarray | None, is_extracted: bool
) -> np.ndarray:
    """Return class indices. Unlabeled training rows get 0, and other unlabeled rows -1."""
    class_values = np.arange(width) if width else values
    if is_ood(name) or "labels" not in arrays or class_values is None:
        count = len(next(iter(arrays.values())))
        return np.full(count, 0 if name == "train" else OOD_LABEL, np.int64)
    labels = arrays["labels"]
    if is_extracted:  # under `--head own`, the data may have more classes than the logits
        return labels.astype(np.int64)
    is_same_type = (labels.dtype.kind == "U") == (class_values.dtype.kind == "U")
    if (is_unknown := ~(np.isin(labels, class_values) & is_same_type)).any():
        rule = (
            f"The logits have classes 0 to {len(class_values) - 1}" if width else "train lacks it"
        )
        raise UserError(
            f"{name} has the label {labels[is_unknown.argmax()]} in row {is_unknown.argmax()}. "
            f"{rule}, and OOD images belong in near/ or far/."
        )
    return class_values.searchsorted(labels).astype(np.int64)


def read_head(arrays: Any) -> Any:
    """Return a head from `weight` and `bias`, or `weight` and a cosine head's `temperature`."""
    if isinstance(arrays, nn.Linear | CosineHead):
        arrays = get_head_arrays(arrays)
    if not isinstance(arrays, Mapping) or "weight" not in arrays:
        raise UserError("The head needs an array named `weight`, and may have a `bias`.")
    validate_choices("array of the head", arrays, ["weight", "bias", "temperature"])
    weight = as_numbers(arrays["weight"], "The head's weight", "classes", "channels")
    bias = as_numbers(arrays.get("bias", np.zeros(len(weight))), "The head's bias", "classes")
    if len(bias) != len(weight) or not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise UserError("The head needs finite numbers: (classes, channels) and (classes,).")
    if len(weight) == 1:  # one sigmoid logit z is the two logits (-z/2, z/2)
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    with torch.device("meta"):  # draws no random numbers
        head: nn.Module = nn.Linear(*weight.shape[::-1])
        if "temperature" in arrays:
            temperature = float(as_array(arrays["temperature"], "Temperatures").flat[0])
            head = CosineHead(weight.shape[1], len(weight), temperature)
    state = {"weight": weight, "bias": bias}
    tensors = {key: torch.from_numpy(state[key].astype(np.float32)) for key in head.state_dict()}
    head.load_state_dict(tensors, assign=True)
    return head.requires_grad_(False).eval()


def get_head_arrays(head: Any) -> Arrays:
    """Return the arrays that `read_head` takes."""
    arrays = {"weight": head.weight.float().numpy(force=True)}
    if isinstance(head, CosineHead):
        return arrays | {"temperature": np.array(head.temperature)}
    bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
    return arrays | {"bias": bias.float().numpy(force=True)}


def _check_head(head: Any, images: ArraySource) -> None:
    shape, arrays = tuple(head.weight.shape), images.arrays
    if "features" not in arrays:
        return
    expected = arrays.get("logits", head.weight.T).shape[1], arrays["features"].shape[1]
    if shape != expected:
        class_text = f" and {expected[0]} classes" if "logits" in arrays else ""
        raise UserError(
            f"The head's weight has the shape {shape}. It must be (classes, channels), with "
            f"{expected[1]} channels{class_text}."
        )
    if "logits" in arrays:
        sample = images.select_rows(np.arange(min(64, len(images))))
        logits = sample.read_tensor("logits")
        if (head(sample.read_tensor("features")) - logits).norm() > 0.05 * logits.norm():
            raise UserError(
                f"The head does not give the logits of {images.name} from its features. Save "
                "the head's own input as the features, or leave out the head or the logits."
            )
