"""`inspect_model` and `FeatureExtractor` on each kind of head."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from openood_replicas import UserError
from openood_replicas.backbones.extractor import FeatureExtractor
from openood_replicas.backbones.heads import is_headless, replace_head
from openood_replicas.backbones.inspection import inspect_model
from openood_replicas.networks.base import build_network
from openood_replicas.networks.copies import list_hooks
from openood_replicas.networks.cosine import CosineHead

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def create_network(*layers):
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), *layers).eval()


def create_pooling():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class MatrixProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.offset = nn.Parameter(torch.randn(8, 3)), nn.Parameter(torch.randn(3))

    def forward(self, features):
        return features @ self.matrix + self.offset


HEADS = {
    "linear": lambda: (create_pooling(), nn.Linear(8, 3)),
    "no_bias": lambda: (create_pooling(), nn.Linear(8, 3, bias=False)),
    "cosine": lambda: (create_pooling(), CosineHead(8, 3, 0.3)),
    "convolution": lambda: (nn.Conv2d(8, 3, 1), create_pooling()),
    "matrix_product": lambda: (create_pooling(), MatrixProduct()),
}


@pytest.mark.parametrize("head_type", HEADS)
@torch.no_grad()
def test_inspect_model_head_maps_features_to_logits(head_type):
    network = create_network(*HEADS[head_type]())
    random_state = torch.get_rng_state()
    info = inspect_model(network, 32, ["1"])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (info.feature_size, info.class_count, info.stage_names) == (8, 3, ("1",))
    assert not info.head.weight.requires_grad and not list_hooks(info.head)
    features = network[:2](IMAGES).mean((2, 3))
    torch.testing.assert_close(info.head(features), network(IMAGES))


@pytest.mark.parametrize("head_type", ["linear", "convolution", "matrix_product"])
@torch.no_grad()
def test_extractor_compiles_and_clones_without_changing_network(head_type):
    network = create_network(*HEADS[head_type]())
    extractor = FeatureExtractor(network, ["1"])
    extractor(IMAGES[:2] + 1)
    features = network[:2](IMAGES).mean((2, 3))
    compiled = torch.compile(extractor, backend="eager", fullgraph=True)
    for function in (extractor, extractor.clone_with_shared_weights(), compiled):
        torch.testing.assert_close(function(IMAGES), [network(IMAGES), features, features])
    assert not list_hooks(network)


def test_inspect_model_gives_no_head_for_nonlinear_logits():
    squeezenet_head = nn.Conv2d(8, 30, 1), nn.ReLU(), create_pooling()
    for layers in (squeezenet_head, (*HEADS["linear"](), nn.Tanh())):
        info = inspect_model(create_network(*layers), 32)
        assert (info.head, info.feature_size) == (None, 8)


def test_extractor_gives_empty_features_for_logits_only():
    network = create_network(create_pooling())
    info = inspect_model(network, 32)
    assert (info.head, info.feature_size, info.class_count) == (None, None, 8)
    assert FeatureExtractor(network)(IMAGES)[1].shape == (3, 0)
    assert is_headless(network, 32, 3) and not is_headless(network, 32, 8)


@pytest.mark.parametrize("last_layer", [nn.Identity(), nn.Flatten(0)])
@torch.no_grad()
def test_single_logit_becomes_two_logits(last_layer):
    network = create_network(create_pooling(), nn.Linear(8, 1), last_layer)
    logits, features = FeatureExtractor(network)(IMAGES)
    torch.testing.assert_close(logits.softmax(1)[:, 1], network(IMAGES).flatten().sigmoid())
    assert not logits.sum(1).any()
    torch.testing.assert_close(inspect_model(network, 32).head(features), logits)


def test_single_class_probe_keeps_one_logit():
    network = replace_head(create_network(create_pooling()), 32, 1)
    assert inspect_model(network, 32).class_count == 1


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ((nn.Linear(8, 3), nn.Softmax(1)), "softmax"),
        ((nn.Linear(8, 3), nn.LogSoftmax(1)), "softmax"),
        ((nn.Linear(8, 1), nn.Sigmoid()), "sigmoid"),
        ((nn.Linear(9, 3),), "fails on images of 32 px"),
    ],
)
def test_inspect_model_rejects_unusable_network(layers, message):
    with pytest.raises(UserError, match=message):
        inspect_model(create_network(create_pooling(), *layers), 32)


@torch.no_grad()
def test_extractor_compiles_builtin_network():
    extractor = FeatureExtractor(build_network("resnet18_32x32", 3, 2))
    expected = extractor(IMAGES)
    actual = torch.compile(extractor, backend="eager", fullgraph=True)(IMAGES)
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_extractor_returns_head_input_of_vit():
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=4).eval()
    expected = vit.forward_head(vit.forward_features(IMAGES), pre_logits=True)
    torch.testing.assert_close(FeatureExtractor(vit)(IMAGES)[1], expected)


class AuxiliaryHeadNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head, self.extra = nn.Linear(3, 5), nn.Linear(5, 4), nn.Linear(4, 2)

    def forward(self, x):
        logits = self.head(self.inner(x.mean((2, 3))))
        return logits, self.extra(logits)


def test_extractor_ignores_other_linear_layers():
    network = AuxiliaryHeadNetwork()
    assert FeatureExtractor(network)(IMAGES)[1].shape == (3, 5)
    network.forward = lambda x: network.head(network.inner(x.mean((2, 3))))[:, [2, 0]]
    assert FeatureExtractor(network)(IMAGES)[1].shape == (3, 5)
    network.forward = lambda x: network.inner(x.mean((2, 3))) @ network.head.weight.T
    assert FeatureExtractor(network)(IMAGES)[1].shape == (3, 5)


def test_extractor_pools_channels_last_stages():
    swin = torchvision.models.SwinTransformer([4, 4], 12, [2], [2], [4, 4], num_classes=2)
    assert FeatureExtractor(swin, ["features.1"])(IMAGES)[2].shape == (3, 12)
