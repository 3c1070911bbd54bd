import argparse

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from openood_replicas import UserError, load_classifier
from openood_replicas.backbones.torch_backbone import TorchBackbone, replace_relu_modules
from openood_replicas.config.yaml_files import list_builtin_configs
from openood_replicas.networks.base import build_network, list_architectures
from openood_replicas.networks.checkpoint import infer_architecture, write_record
from openood_replicas.networks.cosine import CosineHead

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


def set_random_statistics(network):
    """Return `network` in eval mode with random BatchNorm statistics."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1)
    return network.eval()


def assert_relative_close(actual, expected):
    """Compare relative to the norm, since an untrained network's outputs have any scale."""
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_architectures_have_yaml_files():
    assert set(list_builtin_configs("networks")) == set(list_architectures())


LARGE = ("swin", "vit", "regnet")  # in test_imagenet_networks.py


@pytest.mark.parametrize(
    "arch", [name for name in list_architectures() if not name.startswith(LARGE)]
)
@torch.no_grad()
def test_network_implements_openood_interface(arch):
    net = set_random_statistics(build_network(arch, 7, 8 if "32x32" in arch else None))
    logits, feature = net(IMAGES, True)
    maps = net(IMAGES, False, True)[1]
    assert logits.shape == (3, 7) and feature.shape == (3, net.feature_size)
    assert torch.equal(net.get_fc_layer()(feature), net(IMAGES))
    assert torch.equal(net.forward_threshold(IMAGES, 0.01), net.fc(feature.clip(max=0.01)))
    assert torch.equal(maps[-1].flatten(1), feature) and maps[-1].ndim == 4
    assert torch.equal(net.intermediate_forward(IMAGES, 2), maps[2])
    if arch.endswith("_cosine"):
        with pytest.raises(UserError, match="cosine head"):
            net.get_fc()
    else:
        weight, bias = net.get_fc()
        assert_relative_close(torch.from_numpy(feature.numpy() @ weight.T + bias), logits)
    backbone = TorchBackbone(net, CPU, "fp32")
    expected = [logits, feature, *(stage.mean((2, 3)) for stage in maps[1:-1])]
    for actual, expected_tensor in zip(backbone(IMAGES).tensors, expected, strict=True):
        assert_relative_close(actual, expected_tensor)
    assert backbone.layout == torch.channels_last
    assert len(expected) == (4 if "densenet" in arch else 5)


@pytest.mark.parametrize(
    ("arch", "torchvision_name"),
    [("resnet18_224x224", "resnet18"), ("resnet50", "resnet50"), ("mobilenet_v2", "mobilenet_v2")],
)
@torch.no_grad()
def test_torchvision_checkpoint_gives_same_logits(arch, torchvision_name, tmp_path):
    original = set_random_statistics(torchvision.models.get_model(torchvision_name, num_classes=5))
    torch.save(original.state_dict(), tmp_path / "net.pth")
    net = load_classifier(tmp_path / "net.pth")
    assert net.arch == arch
    torch.testing.assert_close(net(IMAGES), original(IMAGES))


@pytest.mark.parametrize("arch", ["densenet3", "resnet34_32x32_cosine"])
def test_infer_architecture_from_keys(arch):
    assert infer_architecture(build_network(arch, 3, 8).state_dict()) == arch


def test_cosine_head_matches_equation_2():
    head, features = CosineHead(6, 100), torch.randn(4, 6)
    expected = torch.cosine_similarity(features[:, None], head.weight, dim=2) / 0.05
    torch.testing.assert_close(head(features), expected)
    assert list(head.state_dict()) == ["weight"] and CosineHead(6, 10).temperature == 0.1


def save_with_cuda_location(weights, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(weights, path)


SAVERS = {
    "module.pth": lambda w, p: torch.save({f"module._orig_mod.{k}": v for k, v in w.items()}, p),
    "wrapped.pth.tar": lambda w, p: torch.save({"state_dict": w, "args": argparse.Namespace()}, p),
    "half.ckpt": lambda w, p: torch.save({k: v.half() for k, v in w.items()}, p),
    "old.ckpt": lambda w, p: torch.save({k: v for k, v in w.items() if "tracked" not in k}, p),
    "net.safetensors": safetensors.torch.save_file,
    "gpu.ckpt": save_with_cuda_location,
}


@pytest.mark.parametrize("name", SAVERS)
def test_load_classifier_reads_common_formats(name, net, tmp_path):
    SAVERS[name](net.state_dict(), tmp_path / name)
    torch.testing.assert_close(
        load_classifier(tmp_path / name)(IMAGES), net(IMAGES), atol=0.1, rtol=0
    )


INVALID_SAVERS = {
    "is a web page": lambda net, p: p.write_text("<!DOCTYPE html><html>Quota exceeded"),
    "is damaged": lambda net, p: p.write_bytes(b"PK\x03\x04 cut short"),
    r"torch.save\(model.state_dict": torch.save,
    "'extra' is not in": lambda net, p: torch.save(net.state_dict() | {"extra": IMAGES}, p),
    "'bn1.bias' has shape": lambda net, p: torch.save(net.state_dict() | {"bn1.bias": IMAGES}, p),
}


@pytest.mark.parametrize("message", INVALID_SAVERS)
def test_load_classifier_reports_invalid_file(message, net, tmp_path):
    INVALID_SAVERS[message](net, tmp_path / "best.ckpt")
    with pytest.raises(UserError, match=message):
        load_classifier(tmp_path / "best.ckpt")


def test_load_classifier_distinguishes_linear_and_cosine(checkpoint, tmp_path):
    with pytest.raises(UserError, match=r"'fc\.bias' is not in the network"):
        load_classifier(checkpoint, "resnet18_32x32_cosine")
    path = tmp_path / "cosine.ckpt"
    torch.save(build_network("resnet18_32x32_cosine", 10, 8).state_dict(), path)
    write_record(path, {"arch": "resnet18_32x32_cosine", "temperature": 0.3})
    assert load_classifier(path).fc.temperature == 0.3
    with pytest.raises(UserError, match="on record as resnet18_32x32_cosine"):
        load_classifier(path, "resnet18_32x32")


class UnfoldableNetwork(nn.Module):
    """Its convolution's output is used twice, and `view` needs the plain layout."""

    def __init__(self, flatten):
        super().__init__()
        self.conv, self.norm, self.head = (
            nn.Conv2d(3, 2, 16, 16),
            nn.BatchNorm2d(2),
            nn.Linear(8, 3),
        )
        self.flatten = flatten

    def forward(self, x):
        x = self.conv(x)
        return self.head(getattr(self.norm(x) + x, self.flatten)(len(x), -1))


@pytest.mark.parametrize("flatten", ["view", "reshape"])
@torch.no_grad()
def test_backbone_preserves_outputs_of_unfoldable_network(flatten):
    net = set_random_statistics(UnfoldableNetwork(flatten))
    torch.testing.assert_close(TorchBackbone(net, CPU, "fp32")(IMAGES).logits, net(IMAGES))


@torch.no_grad()
def test_bf16_backbone_keeps_fp32_head(net):
    outputs = TorchBackbone(net, CPU, "bf16")(IMAGES)
    torch.testing.assert_close(outputs.logits, net.fc(outputs.features))
    assert 0 < (outputs.logits - net(IMAGES)).norm() < 0.05 * net(IMAGES).norm()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("cls", [nn.ReLU, nn.ReLU6])
def test_clamp_bits_is_exact_for_all_bf16_values(cls, inplace):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    numbers = numbers[~numbers.isnan()]
    inputs, clamped = numbers.clone(), replace_relu_modules(cls(inplace))
    assert type(clamped) is not cls
    assert torch.equal(clamped(inputs), cls()(numbers))
    assert torch.equal(inputs, numbers) != inplace


@pytest.mark.parametrize("nan_source", ["weights", "images"])
def test_bf16_backbone_rejects_nan(net, nan_source):
    images = IMAGES.clone()
    (net.conv1.weight.data if nan_source == "weights" else images)[-1] = -torch.nan
    with pytest.raises(UserError, match="NaN"):
        TorchBackbone(net, CPU, "bf16")(images)


def test_backbone_halves_batch_on_out_of_memory():
    class OutOfMemoryNetwork(UnfoldableNetwork):
        def forward(self, x):
            if len(x) > 2:
                raise torch.OutOfMemoryError
            return super().forward(x)

    backbone = TorchBackbone(OutOfMemoryNetwork("reshape"), CPU, "fp32")
    assert len(backbone(IMAGES.repeat(4, 1, 1, 1)).logits) == 12 and backbone.max_batch_size <= 2


def test_load_classifier_detects_corrupt_tensor(net, tmp_path):
    torch.save(net.state_dict(), path := tmp_path / "net.ckpt")
    content = path.read_bytes()
    start = content.index(net.layer4[1].conv2.weight.detach().numpy().tobytes())
    path.write_bytes(content[:start] + bytes(8) + content[start + 8 :])
    with pytest.raises(UserError, match="damaged"):
        load_classifier(path)


def test_load_classifier_reads_lightning_checkpoint(net, tmp_path):
    weights = {f"model.{key}": value for key, value in net.state_dict().items()}
    extras = {"best": np.float64(0.9), "epoch": np.int64(3), "directory": tmp_path}
    torch.save({"state_dict": weights} | extras, tmp_path / "net.ckpt")
    assert torch.equal(load_classifier(tmp_path / "net.ckpt").fc.weight, net.fc.weight)
