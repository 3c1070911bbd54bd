"""A linear head on a frozen feature backbone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .base import Network
from .copies import copy_for_inference

_DISTILLED_HEADS = {"head_dist": "head", "distillation_classifier": "cls_classifier"}


class FrozenClassifier(nn.Module):
    """`backbone` and a linear head, with OpenOOD's network interface except feature maps."""

    def __init__(self, backbone: nn.Module, feature_size: int, num_classes: int) -> None:
        super().__init__()
        self.backbone, self.feature_size = backbone, feature_size
        with torch.random.fork_rng([]):  # `skip_init` would import sympy, which is slow
            self.fc = nn.Linear(feature_size, num_classes)
        self.set_head(torch.zeros_like(self.fc.weight), torch.arange(num_classes) + 2.0)
        self.eval()

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        self.fc.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, x: Tensor, return_feature: bool = False) -> Any:
        features = get_first_output(self.backbone(x)).to(self.fc.weight.dtype)
        logits = self.fc(features)
        return (logits, features) if return_feature else logits

    def forward_threshold(self, x: Tensor, threshold: float) -> Tensor:
        return self.fc(self(x, return_feature=True)[1].clip(max=threshold))

    def get_fc(self) -> tuple[np.ndarray, np.ndarray]:
        return Network.get_fc(self)  # type: ignore[arg-type]

    def get_fc_layer(self) -> nn.Module:
        return self.fc


def get_first_output(result: Any) -> Any:
    """Return the first element or the `logits` attribute of `result`, or else `result`."""
    return result[0] if isinstance(result, tuple | list) else getattr(result, "logits", result)


def join_heads(network: nn.Module) -> nn.Module:
    """Replace a distilled model's two averaged heads by one head on their concatenated inputs."""
    linear_names = [
        name for name, module in network.named_modules() if isinstance(module, nn.Linear)
    ]
    for distillation_name, class_name in _DISTILLED_HEADS.items():
        for name in (name for name in linear_names if distillation_name in name.split(".")):
            network = copy_for_inference(network)
            class_head, distillation_head = (
                network.get_submodule(n)
                for n in (name.replace(distillation_name, class_name), name)
            )
            assert isinstance(class_head, nn.Linear) and isinstance(distillation_head, nn.Linear)
            # The model's average of the padded inputs is then half of their concatenation.
            network.set_submodule(
                name.replace(distillation_name, class_name),
                nn.ZeroPad1d((0, distillation_head.in_features)),
            )
            network.set_submodule(name, nn.ZeroPad1d((class_head.in_features, 0)))
            weight = torch.cat([class_head.weight, distillation_head.weight], 1)
            joined = FrozenClassifier(network, weight.shape[1], len(weight))
            joined.set_head(weight, (class_head.bias + distillation_head.bias) / 2)
            return joined
    return network
