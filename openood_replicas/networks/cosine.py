"""The cosine head (COD, equations 2 and 13)."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import validate_range


def get_default_temperature(num_classes: int) -> float:
    """Return the COD paper's temperature: 0.05 for 100 or more classes, otherwise 0.1."""
    return 0.05 if num_classes >= 100 else 0.1


class CosineHead(nn.Module):
    """logit_c = cos(feature, w_c) / temperature. It can replace any last linear layer."""

    def __init__(self, in_features: int, out_features: int, temperature: float | None = None):
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.temperature = (
            get_default_temperature(out_features) if temperature is None else temperature
        )
        validate_range("The temperature", self.temperature, 1e-4, 100)
        bound = in_features**-0.5
        self.weight = nn.Parameter(torch.empty(out_features, in_features).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=-1))
        return cosines / self.temperature

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, temperature={self.temperature}"


def has_cosine_head(network: nn.Module) -> bool:
    """Return whether any module of `network` is a `CosineHead`."""
    return any(isinstance(module, CosineHead) for module in network.modules())


def warn_if_linear_head(detector: Any, network: nn.Module) -> None:
    """Log a warning if `detector` is designed for a cosine head and `network` has none."""
    if detector.expects_cosine_head and not has_cosine_head(network):
        logging.getLogger(__name__).warning(
            f"{detector.name} is designed for a cosine head. None was found in this network, "
            "so expect weaker results."
        )
