"""`TorchBackbone` on custom networks with hooks and reparametrized weights."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from openood_replicas.backbones.torch_backbone import TorchBackbone

IMAGES = torch.randn(40, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")
ACTIVATIONS = {}


class SmallNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 3)

    def train(self, mode=True):  # returns nothing, as overrides that freeze BatchNorm often do
        super().train(mode)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).mean((2, 3)))


class HookedNetwork(SmallNetwork):
    def __init__(self, uses_global):
        super().__init__()
        self.activations = None if uses_global else {}
        self.conv.register_forward_hook(lambda *call: self.get_store().update(maps=call[2]))

    def get_store(self):
        return ACTIVATIONS if self.activations is None else self.activations

    def forward(self, x):
        self.norm(self.conv(x))
        time.sleep(0.002)  # lets another thread overwrite it
        return self.head(self.get_store()["maps"].mean((2, 3)))


def apply_change(change, network=None):
    change(network := network or SmallNetwork())
    return network


def add_batch_norm_hook(network):
    maximum = float(network.conv(IMAGES[:2]).detach().max())
    network.norm.register_forward_hook(lambda *call: call[2].where(call[2] <= maximum, 100))


NETWORKS = {
    "a hook that fills an attribute": lambda: HookedNetwork(False),
    "the same, after a training step": lambda: apply_change(
        lambda net: net(IMAGES), HookedNetwork(False)
    ),
    "a hook that fills a global": lambda: HookedNetwork(True),
    "a hook on a BatchNorm": lambda: apply_change(add_batch_norm_hook),
    "spectral norm": lambda: apply_change(lambda net: nn.utils.spectral_norm(net.conv)),
    "pruned": lambda: apply_change(lambda net: prune.l1_unstructured(net.conv, "weight", 0.5)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_backbone_matches_custom_network(name):
    network = NETWORKS[name]()
    actual = TorchBackbone(network, CPU, "fp32", max_batch_size=2)(IMAGES).logits
    network.eval()
    torch.testing.assert_close(actual, network(IMAGES).detach(), rtol=1e-4, atol=1e-4)


def test_backbone_is_thread_safe(net):
    backbone, images = TorchBackbone(net, CPU, "fp32"), IMAGES.split(1)
    expected = [backbone(image).tensors for image in images]
    with ThreadPoolExecutor(4) as threads:
        actual = [outputs.tensors for outputs in threads.map(backbone, images)]
    torch.testing.assert_close(actual, expected)
