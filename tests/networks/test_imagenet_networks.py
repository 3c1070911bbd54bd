"""The networks of OpenOOD's ImageNet script: narrow where numbers matter, else without weights."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models

from openood_replicas import UserError, load_classifier, register
from openood_replicas.backbones.extractor import FeatureExtractor
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.networks import base, hub
from openood_replicas.networks.base import build_network
from openood_replicas.networks.checkpoint import infer_architecture, load_weights_strictly
from openood_replicas.networks.torchvision_models import RegNet, Swin, VisionTransformer

ARCHS = ["swin-t", "vit-b-16", "regnet"]
IMAGES = torch.randn(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
SWIN = {"embed_dim": 6, "depths": [2] * 4, "num_heads": [1, 2, 3, 4]}
VIT = {"image_size": 64, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 16}
BLOCKS = models.regnet.BlockParams([1, 2, 1, 1], [8, 16, 24, 32], [8] * 4, [1] * 4, [2] * 4, 0.25)
TORCHVISION_BUILDERS = {
    "swin-t": partial(models.SwinTransformer, [4, 4], window_size=[7, 7], **SWIN),
    "vit-b-16": partial(models.VisionTransformer, patch_size=16, num_layers=12, **VIT),
    "regnet": partial(models.RegNet, BLOCKS),
}
BUILTIN_BUILDERS = {
    "swin-t": lambda classes, _=0: Swin(TORCHVISION_BUILDERS["swin-t"](), 48, classes),
    "vit-b-16": lambda classes, _=0: VisionTransformer(TORCHVISION_BUILDERS["vit-b-16"](), classes),
    "regnet": lambda classes, _=0: RegNet(TORCHVISION_BUILDERS["regnet"](), classes),
}


@pytest.fixture
def narrow_builders(monkeypatch):
    for arch, builder in BUILTIN_BUILDERS.items():
        monkeypatch.setitem(base._BUILDERS, arch, builder)


@torch.no_grad()
def add_parameter_noise(network):
    """Add noise, since zero-initialized heads and biases would hide a difference."""
    for parameter in network.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return network.eval()


def assert_relative_close(actual, expected):
    assert actual.shape == expected.shape and (actual - expected).norm() < 1e-5 * expected.norm()


def get_layout(network):
    """Return each tensor's shape and each layer's settings, such as a ViT's head count."""
    settings = {
        name: {key: v for key, v in vars(m).items() if isinstance(v, int | float | tuple | list)}
        for name, m in network.named_modules()
        if name and any(True for _ in m.parameters())
    }
    return {key: value.shape for key, value in network.state_dict().items()}, settings


@pytest.mark.parametrize("arch", ARCHS)
def test_imagenet_network_matches_torchvision_layout(arch, monkeypatch):
    blocks = models.regnet.BlockParams
    derive = blocks.from_init_params

    def derive_on_cpu(**settings):
        with torch.device("cpu"):
            return derive(**settings)

    monkeypatch.setattr(blocks, "from_init_params", derive_on_cpu)
    with torch.device("meta"):
        reference = models.get_model(hub.TORCHVISION[arch][0])
        network = build_network(arch, 1000, build_network(arch, 1).width)
    assert get_layout(network) == get_layout(reference)
    assert infer_architecture(reference.state_dict()) == arch


@pytest.mark.parametrize("head", ["", "_cosine"])
@pytest.mark.parametrize("arch", ARCHS)
@torch.no_grad()
def test_imagenet_network_implements_openood_interface(arch, head, narrow_builders):
    net = add_parameter_noise(build_network(arch + head, 7))
    logits, feature = net(IMAGES, True)
    maps = net(IMAGES, False, True)[1]
    assert logits.shape == (3, 7) and feature.shape == (3, net.feature_size)
    assert torch.equal(net.get_fc_layer()(feature), logits)
    assert torch.equal(net.intermediate_forward(IMAGES, 2), maps[2])
    assert all(net.get_submodule(name) for name in (*net.last_stage, "fc"))
    expected = [logits, feature, *(stage.mean((2, 3)) for stage in maps[1:-1])]
    backbone = TorchBackbone(net, torch.device("cpu"), "fp32")
    for actual, expected_tensor in zip(backbone(IMAGES).tensors, expected, strict=True):
        assert_relative_close(actual, expected_tensor)
    bf16_logits = TorchBackbone(net, torch.device("cpu"), "bf16")(IMAGES).logits
    assert 0 < (bf16_logits - logits).norm() < 0.1 * logits.norm()


@pytest.mark.parametrize(
    ("arch", "version", "expected"),
    [
        ("resnet50", 1, (256, 224, "bilinear")),
        ("resnet50", 2, (232, 224, "bilinear")),
        ("swin-t", 1, (232, 224, "bicubic")),
        ("vit-b-16", 1, (256, 224, "bilinear")),
        ("regnet", 1, (384, 384, "bicubic")),
    ],
)
def test_weights_preprocessing_matches_torchvision(arch, version, expected):
    weights = hub.get_torchvision_weights(arch, version)
    record = hub.get_weights_preprocessing(weights)
    resize_crop = ResizeCrop(**record["framing"])
    assert resize_crop == ResizeCrop(*expected)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 501, 3), np.uint8))
    pixels = torch.tensor(resize_crop.resize_and_crop(image)).permute(2, 0, 1)
    assert torch.equal(
        Normalization(**record["normalisation"])(pixels), weights.transforms()(image)
    )


def test_load_published_rejects_unknown_version():
    with pytest.raises(UserError, match=r"--tvs-version of swin-t: '2'\. Choose from: 1"):
        hub.load_published("swin-t", 2)


@torch.no_grad()
def test_load_published_renames_legacy_vit_keys(narrow_builders, monkeypatch):
    reference = add_parameter_noise(TORCHVISION_BUILDERS["vit-b-16"]())
    state = {
        key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for key, value in reference.state_dict().items()
    }
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    net, record = hub.load_published("vit-b-16")
    assert_relative_close(net(IMAGES), reference(IMAGES))
    assert record["weights"] == "ViT_B_16_Weights.IMAGENET1K_V1"


@pytest.mark.parametrize(("classes", "size"), [(1000, 384), (10, None)])
def test_default_preprocessing_requires_1000_classes(classes, size, narrow_builders, tmp_path):
    torch.save(
        TORCHVISION_BUILDERS["regnet"](num_classes=classes).state_dict(), tmp_path / "net.pth"
    )
    record = load_classifier(tmp_path / "net.pth", "regnet").training_record
    assert record.get("framing", {}).get("image_size") == size


@pytest.mark.openood
@pytest.mark.parametrize("arch", ["resnet50", *ARCHS])
@torch.no_grad()
def test_imagenet_network_matches_openood_outputs(arch, narrow_builders, monkeypatch):
    register()
    from openood import networks

    monkeypatch.setattr(models.regnet.BlockParams, "from_init_params", lambda **_: BLOCKS)
    reference = {
        "resnet50": networks.ResNet50,
        "swin-t": partial(networks.Swin_T, **SWIN),
        "vit-b-16": partial(networks.ViT_B_16, **VIT),
        "regnet": networks.RegNet_Y_16GF,
    }[arch]()
    reference = reference.eval() if arch == "resnet50" else add_parameter_noise(reference)
    load_weights_strictly(
        network := build_network(arch, 1000).eval(), reference.state_dict(), arch, "OpenOOD"
    )
    for actual, expected in zip(
        FeatureExtractor(network)(IMAGES), reference(IMAGES, True), strict=False
    ):
        assert_relative_close(actual, expected)
    if arch in ("swin-t", "vit-b-16"):  # its other classes lack some of this
        assert_relative_close(
            network.forward_threshold(IMAGES, 0.1), reference.forward_threshold(IMAGES, 0.1)
        )
        np.testing.assert_equal(network.get_fc(), reference.get_fc())


def test_load_published_regnet_keeps_imagenet_c_size(narrow_builders, monkeypatch):
    state = TORCHVISION_BUILDERS["regnet"]().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    resize_crop = ResizeCrop.from_record(hub.load_published("regnet")[1]["framing"])
    assert (resize_crop.image_size, resize_crop.framed_size) == (384, 224)
