"""The built-in networks and benchmarks match OpenOOD's definitions."""

from functools import partial

import pytest
import torch

from openood_replicas import UserError, register
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.benchmark_config import find_benchmark_config
from openood_replicas.data.sources import Source, Storage
from openood_replicas.networks.base import build_network
from openood_replicas.networks.checkpoint import create_network_from_weights, write_record
from openood_replicas.networks.loading import LoadOptions, load_network
from openood_replicas.plugin.importer import find_openood_configs
from openood_replicas.plugin.workarounds import SPECIAL_NETWORKS, build_special_network

pytestmark = pytest.mark.openood


@pytest.fixture(autouse=True)
def register_plugin():
    register()


@pytest.mark.parametrize(
    ("arch", "reference"),
    [
        ("resnet18_32x32", "ResNet18_32x32"),
        ("resnet18_224x224", "ResNet18_224x224"),
        ("resnet50", "ResNet50"),
        ("densenet3", "DenseNet3"),
    ],
)
@torch.no_grad()
def test_builtin_network_matches_openood(arch, reference):
    from openood import networks

    from openood_replicas.backbones.extractor import FeatureExtractor

    original, images = getattr(networks, reference)(num_classes=3), torch.randn(4, 3, 32, 32)
    original(images)
    builtin = create_network_from_weights(original.state_dict(), arch, reference)
    actual, expected = FeatureExtractor(builtin)(images), FeatureExtractor(original.eval())(images)
    assert len(actual) > 3
    for network, maps in ((builtin, actual), (original, expected)):
        for module in network.modules():  # the layers that `gram` reads
            if isinstance(module, torch.nn.ReLU | torch.nn.Conv2d):
                module.register_forward_hook(lambda *call, maps=maps: maps.append(call[2]))
        network(images)
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() < 1e-5 * b.norm()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet200", "imagenet"])
def test_builtin_benchmark_matches_evaluator(name, tmp_path):
    from openood.evaluation_api.datasets import DATA_INFO
    from openood.evaluation_api.preprocessor import default_preprocessing_dict

    config, info, expected = (
        find_benchmark_config(name, tmp_path)[0],
        DATA_INFO[name],
        default_preprocessing_dict[name],
    )
    assert [config["pre_size"], config["image_size"], [config["mean"], config["std"]]] == list(
        expected.values()
    )
    pairs = [(config[split], info["id"][split]) for split in info["id"]] + [
        (config["ood_val"], info["ood"]["val"])
    ]
    for group, reference in (
        ("near", info["ood"]["near"]),
        ("far", info["ood"]["far"]),
        ("csid", info["csid"]),
    ):
        assert [n for n in config.get(group, []) if n != "imagenet_es"] == [
            n for n in reference["datasets"] if n != "imagenet_es"
        ]
        pairs += [(config[group][member], reference[member]) for member in reference["datasets"]]
    for builtin, reference in pairs:
        source = Source.parse(builtin, "test", tmp_path, Storage(tmp_path, tmp_path, 28))
        assert (source.path, source.images) == (
            tmp_path / reference["imglist_path"],
            tmp_path / reference["data_dir"],
        )


def test_load_benchmark_reads_openood_yaml(data_root):
    actual = load_benchmark(find_openood_configs() / "datasets/cifar10/cifar10.yml", data_root)
    expected = load_benchmark("cifar10", data_root)
    assert (actual.resize_crop, actual.normalization) == (
        expected.resize_crop,
        expected.normalization,
    )
    assert [s.source for s in actual.get_datasets().values()] == [
        s.source for s in expected.get_datasets().values()
    ]


@pytest.mark.parametrize("arch", ["resnet18_32x32", "resnet18_32x32_cosine"])
def test_get_network_loads_prefixed_checkpoint_or_rejects_it(arch, tmp_path):
    from openood.networks import get_network
    from openood.utils import Config

    weights = build_network(arch, 10).state_dict()
    torch.save({f"module.{key}": value for key, value in weights.items()}, tmp_path / "net.ckpt")
    config = Config(name="resnet18_32x32", num_classes=10, num_gpus=0, pretrained=True)
    config.checkpoint = str(tmp_path / "net.ckpt")
    if arch.endswith("_cosine"):
        write_record(tmp_path / "net.ckpt", {"arch": arch})
        with pytest.raises(UserError, match="on record as"):
            get_network(config)
    else:
        torch.testing.assert_close(get_network(config).state_dict(), weights)


@pytest.mark.parametrize("name", ["csi", "udg", "palm", "ASCOODNet"])
@torch.no_grad()
def test_wrapped_checkpoint_gives_openood_outputs(name, tmp_path):
    from openood.networks import ResNet18_32x32

    from openood_replicas.backbones.extractor import FeatureExtractor

    module = pytest.importorskip(f"openood.networks.{name.lower().removesuffix('net')}_net")
    backbone, images = ResNet18_32x32(num_classes=3), torch.randn(2, 3, 32, 32)
    reference = {
        "csi": lambda: module.CSINet(backbone, 512, 3),
        "udg": lambda: module.UDGNet(backbone, 3, 1000),
        "palm": lambda: module.PALMNet(backbone, "mlp", 128, 3),
        "ASCOODNet": lambda: module.ASCOODNet(backbone),
    }[name]().eval()
    if name == "ASCOODNet":
        reference.set_params(0.5)
    torch.save(reference.state_dict(), tmp_path / "best.ckpt")
    wrap = partial(build_special_network, name, 3) if name in SPECIAL_NETWORKS else None
    network, _ = load_network(tmp_path / "best.ckpt", None, 3, LoadOptions(wrap=wrap))
    extractor = FeatureExtractor(network)
    features = backbone(images) if name == "csi" else reference(images, return_feature=True)[1]
    torch.testing.assert_close(extractor(images)[:2], [reference(images), features])
    torch.testing.assert_close(extractor(images[:1])[1], features[:1])
