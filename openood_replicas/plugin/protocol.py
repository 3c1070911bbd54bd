"""OpenOOD's postprocessor protocol and its config objects, with or without OpenOOD."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..config.postprocessors import Section
from ..config.yaml_files import merge_configs
from ..data.preprocessing import Normalization
from .importer import find_openood_root, import_openood

Loaders = Mapping[str, Any]


def get_module_device(net: nn.Module) -> torch.device:
    """Return the device of the first parameter of `net`, or the CPU."""
    return next((parameter.device for parameter in net.parameters()), torch.device("cpu"))


def is_openood_imported() -> bool:
    """Return whether OpenOOD's postprocessors are imported already."""
    return "openood.postprocessors" in sys.modules


class AttributeDict(dict[str, Any]):
    """Replaces OpenOOD's `Config`, whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"The config has no `{key}`. Give it with --set or in the YAML.")
        return AttributeDict(self[key]) if isinstance(self[key], dict) else self[key]


def create_postprocessor_config(section: Section, dataset: dict[str, Any]) -> Any:
    """Return the `config` that the constructor of a custom postprocessor takes."""
    defaults: Section = {"APS_mode": False, "postprocessor_args": {}, "postprocessor_sweep": {}}
    content = {"postprocessor": merge_configs(defaults, section), "dataset": dataset}
    if not is_openood_imported():
        return AttributeDict(content)
    from openood.utils.config import Config

    return Config(content)


def register_dataset(
    name: str, class_count: int, normalization: Normalization | None
) -> dict[str, Any]:
    """Return a config's `dataset` section. OpenOOD's methods look up its name in two tables."""
    if is_openood_imported():
        from openood.postprocessors.info import num_classes_dict
        from openood.preprocessors.transform import normalization_dict

        name = f"{name}-job"
        num_classes_dict[name] = class_count
        if normalization:
            normalization_dict[name] = [list(normalization.mean), list(normalization.std)]
    return {"name": name, "num_classes": class_count}


class _PlaceholderBase:
    """The base class until OpenOOD is found. `object` cannot be replaced in `__bases__`."""


class Postprocessor(_PlaceholderBase):
    """A postprocessor that derives from OpenOOD's `BasePostprocessor` once OpenOOD is found."""

    APS_mode = False
    hyperparam_search_done = False
    setup_flag = False
    config: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # Not at import time: scripts often put OpenOOD on the path after their imports.
        if Postprocessor.__bases__ == (_PlaceholderBase,) and find_openood_root():
            import_openood()
            from openood.postprocessors import BasePostprocessor

            Postprocessor.__bases__ = (BasePostprocessor,)
        return object.__new__(cls)

    def postprocess(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted class and the score of each image."""
        raise NotImplementedError

    def inference(
        self, net: nn.Module, data_loader: Iterable[Any], progress: bool = True
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the predicted class, the score and the label of each image of `data_loader`."""
        batches = [
            (*self.postprocess(net, batch["data"]), batch["label"])
            for batch in tqdm(data_loader, disable=None if progress else True)
        ]
        pred, conf, label = (torch.cat(x).cpu().numpy() for x in zip(*batches, strict=True))
        return pred.astype(int), conf, label.astype(int)
