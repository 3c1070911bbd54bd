"""Checkpoints as other projects save them."""

import argparse
import hashlib
import os
import re
import tarfile
from collections import OrderedDict

import numpy as np
import pytest
import timm
import torch
import yaml
from support import create_random_pixels
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision.transforms.functional import to_pil_image, to_tensor

from openood_replicas import UserError, fit_detector, load_classifier, load_detector
from openood_replicas.adapters.replay import ReplayNetwork
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.data.preprocessing import Normalization
from openood_replicas.networks.base import build_network
from openood_replicas.networks.checkpoint import (
    check_consistent_records,
    check_distinct_checkpoints,
    read_checkpoint_file,
    read_record,
    write_record,
)
from openood_replicas.networks.loading import load_network

PIXELS = create_random_pixels(4, 32)
IMAGES = Normalization(0.5, 0.5)(PIXELS)


@pytest.fixture
def save(tmp_path):
    def save_checkpoint(content, **options):
        torch.save(content, tmp_path / "net.ckpt", **options)
        return tmp_path / "net.ckpt"

    return save_checkpoint


@pytest.fixture(scope="module")
def state():
    return build_network("resnet18_32x32", 10, 4).state_dict()


def replace_in_keys(weights, pattern, replacement):
    return {re.sub(pattern, replacement, key): value for key, value in weights.items()}


def assert_weights_equal(network, weights):
    torch.testing.assert_close(dict(network.state_dict()), dict(weights), rtol=0, atol=0)


def create_network(num_classes, in_channels=3):
    layers = nn.Conv2d(in_channels, 4, 32), nn.Flatten(), nn.Linear(4, num_classes)
    return nn.Sequential(OrderedDict(zip(("conv", "flat", "head"), layers, strict=True)))


def create_with_channels(in_channels, num_classes):
    return create_network(num_classes, in_channels)


def create_with_default(num_classes=10):
    return create_network(num_classes)


def create_with_depth(depth):
    return create_network(depth)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "model._orig_mod."),
        ("^", "module.encoder.0."),
        (r"^(?!fc)", "backbone."),
        (r"^fc\.", "linear."),
        (r"^fc\.", "classifier."),
    ],
)
def test_load_classifier_removes_prefix_and_renames_head(pattern, replacement, state, save):
    assert_weights_equal(load_classifier(save(replace_in_keys(state, pattern, replacement))), state)


@pytest.mark.parametrize("arch", [f"{__name__}:create_network", "timm:test_resnet"])
def test_external_network_loads_with_any_prefix(arch, save):
    weights = (
        timm.create_model(arch[5:], num_classes=3) if "timm" in arch else create_network(3)
    ).state_dict()
    assert_weights_equal(
        load_network(save(replace_in_keys(weights, "^", "net.module.")), arch, 3)[0], weights
    )


@pytest.mark.parametrize("extra", ["normalize.mean", "projection.weight", "conv1.weight"])
def test_extra_tensors_are_dropped_only_on_request(extra, state, save):
    path = save(replace_in_keys(state, "^", "net.") | {extra: torch.ones(4, 3)})
    with pytest.raises(UserError, match="is not in the network"):
        load_classifier(path, "resnet18_32x32")
    assert_weights_equal(load_classifier(path, weights="net"), state)


def merge_with_average(plain, mean):
    both = replace_in_keys(plain, "^", "model.") | replace_in_keys(mean, "^", "model_ema.module.")
    return {"state_dict": both | {"model_ema.n_averaged": torch.tensor(3)}}


@pytest.mark.parametrize(
    ("key", "pack"),
    [
        ("state_dict_ema", lambda plain, mean: {"state_dict_ema": mean, "state_dict": plain}),
        ("ema", lambda plain, mean: {"network": plain, "ema": {"module": mean, "updates": 3}}),
        ("model_ema", merge_with_average),
    ],
)
def test_averaged_weights_are_reported_and_selectable(key, pack, state, save, caplog):
    mean = {name: value + 1 for name, value in state.items()}
    path = save(pack(state, mean))
    assert_weights_equal(load_classifier(path), state)
    assert re.search(f"Using .* also holds .*{key}.*--weights", caplog.messages[-1])
    assert_weights_equal(load_classifier(path, weights=key), mean)
    assert re.search(f"Using the weights under '[^']*{key}", caplog.messages[-1])
    with pytest.raises(UserError, match="Unknown --weights"):
        load_classifier(path, weights="teacher")


def test_ambiguous_state_dicts_require_key(net, save, caplog):
    content = {"swa": AveragedModel(net).state_dict(), "best": {"accuracy": torch.tensor(0.9)}}
    assert_weights_equal(load_classifier(save(content)), net.state_dict())
    assert not caplog.messages
    with pytest.raises(UserError, match=r"student, teacher\. Choose with --weights"):
        load_classifier(save({"student": net.state_dict(), "teacher": net.state_dict()}))


def test_numpy_values_are_ignored(state, save):
    arrays = [np.eye(2, dtype=np.float16), np.array(["cat"]), np.array([]), np.array([None])]
    extras = {"arrays": arrays, "best": np.bool_(True), "random": np.random.get_state()}
    assert_weights_equal(load_classifier(save({"model": state} | extras)), state)


def test_pickle_protocol_4_is_reported(state, save):
    with pytest.raises(UserError, match="is in pickle protocol 4"):
        load_classifier(save(state, pickle_protocol=4))


def test_tar_format_is_reported(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(UserError, match="is a tar archive"):
        load_classifier(tmp_path / "old.pth")


def test_key_mismatch_lists_only_missing_key(state, save):
    with pytest.raises(UserError, match=r"32x32: 'bn1\.bias' is missing\.\n.*module:factory"):
        load_classifier(save({k: v for k, v in state.items() if k != "bn1.bias"}))


@pytest.mark.parametrize(
    "factory", ["create_network", "create_with_channels", "create_with_default"]
)
def test_factory_receives_class_count(factory, save):
    weights = create_network(7).state_dict()
    assert_weights_equal(load_network(save(weights), f"{__name__}:{factory}", 7)[0], weights)


def test_factory_with_required_argument_is_rejected():
    with pytest.raises(UserError, match="needs the argument `depth`"):
        load_network(None, f"{__name__}:create_with_depth", 7)


def test_factory_weights_are_logged_with_hash(caplog):
    network = load_network(None, f"{__name__}:create_network", 7)[0]
    content = b"".join(value.numpy().tobytes() for value in network.state_dict().values())
    assert hashlib.sha256(content).hexdigest() in caplog.text and "no --checkpoint" in caplog.text


@pytest.mark.parametrize("classes", ["cat", [0, 1], {"cat": 0}])
def test_record_classes_must_be_names(classes, state, save):
    write_record(path := save(state), {"classes": ["cat", "dog"]})
    assert load_classifier(path).training_record["classes"] == ["cat", "dog"]
    write_record(path, {"classes": classes})
    with pytest.raises(UserError, match="list of names"):
        load_classifier(path)


def to_grayscale_weights(weights):
    return weights | {"conv1.weight": weights["conv1.weight"].sum(1, keepdim=True)}


def remove_bias(weights):
    return {key: value for key, value in weights.items() if key != "fc.bias"}


@torch.no_grad()
def test_linear_head_loads_without_bias(state, save):
    network = load_classifier(save(remove_bias(state)), "resnet18_32x32")
    logits, features = network(IMAGES, return_feature=True)
    torch.testing.assert_close(logits, features @ state["fc.weight"].T)
    feature_network = ReplayNetwork(nn.Linear(4, 10, bias=False), 4)
    assert network.get_fc()[1].tolist() == feature_network.get_fc()[1].tolist() == [0] * 10


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32 * 32, 3)

    def forward(self, x):
        return self.head(x.view(-1, 32 * 32))


@pytest.mark.parametrize("network_type", ["builtin", "factory", "timm", "perceptron"])
@torch.no_grad()
def test_grayscale_network_matches_pillow_conversion(network_type, state, save):
    def save_and_load(arch, original):
        return load_network(save(original.state_dict()), arch, 3)[0]

    network = {
        "builtin": lambda: load_classifier(save(to_grayscale_weights(state))),
        "factory": lambda: save_and_load(f"{__name__}:create_with_channels", create_network(3, 1)),
        "timm": lambda: save_and_load(
            "timm:test_resnet", timm.create_model("test_resnet", in_chans=1, num_classes=3)
        ),
        "perceptron": Perceptron,
    }[network_type]()
    # Colors whose gray value is an integer, so that Pillow's rounding has no effect.
    colors = create_random_pixels(1, 1600).flatten(2)[0]
    colors = colors[:, torch.tensor([299, 587, 114]) @ colors.long() % 1000 == 0]
    pixels = colors[:, : 2 * 32 * 32].reshape(3, 2, 32, 32).transpose(0, 1)
    gray_images = torch.stack([to_tensor(to_pil_image(image).convert("L")) for image in pixels])
    backbone = TorchBackbone(network, torch.device("cpu"), "fp32")
    actual = backbone(Normalization(0.5, 0.5)(pixels)).logits
    torch.testing.assert_close(actual, network((gray_images - 0.5) / 0.5))


def test_grayscale_network_without_bias_round_trips(net, save, data_root, tmp_path):
    path = save(remove_bias(to_grayscale_weights(net.state_dict())))
    options = {"arch": "resnet18_32x32", "data_root": data_root, "precision": "fp32"}
    detector = fit_detector(checkpoint=path, postprocessor="replica_ebo", replicas=2, **options)
    detector.save(tmp_path / "d.safetensors")
    images = [to_pil_image(image) for image in PIXELS]
    assert load_detector(tmp_path / "d.safetensors")(images) == detector(images)


@pytest.mark.openood
def test_grayscale_scores_match_openood_evaluator(net, save, run, data_root):
    from openood_replicas import register
    from openood_replicas.plugin.importer import find_openood_configs

    register()
    from openood.evaluation_api import Evaluator

    network = load_classifier(path := save(to_grayscale_weights(net.state_dict()))).cuda()
    directories = str(data_root), str(find_openood_configs())
    evaluator = Evaluator(network, "cifar10", *directories, postprocessor_name="msp", num_workers=0)
    actual = evaluator.postprocessor.inference(network, evaluator.dataloader_dict["id"]["test"])[1]
    expected = run(checkpoint=path, postprocessor="msp", ood=["tin"]).runs[0][-1].sets["test"]
    np.testing.assert_allclose(actual, expected.conf, atol=1e-3)


@pytest.mark.parametrize("protocol", [2, 4])
def test_legacy_format_preserves_tensors(protocol, state, save):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = [
        matrix.T,
        matrix[1:, 2],
        matrix.half(),
        matrix > 3,
        torch.empty(0),
        nn.Parameter(matrix),
    ]
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(1), "array": np.eye(2)}
    content = {"state_dict": state, "tensors": tensors} | extras
    path = save(content, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    assert_weights_equal(load_classifier(path), state)
    actual = read_checkpoint_file(path)
    torch.testing.assert_close(actual["tensors"], tensors, rtol=0, atol=0)
    assert actual["args"].lr == 0.1
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint_file(path)


class DirectoryCreator:
    """Creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoint_code_is_not_run(is_zip, state, save, tmp_path):
    content = {"state_dict": state, "object": DirectoryCreator(tmp_path / "marker")}
    path = save(content, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match="could run code"):
        load_classifier(path)
    assert not (tmp_path / "marker").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "marker").exists()


def test_check_distinct_checkpoints_rejects_identical_files(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, content in zip(paths, [b"1", b"2", b"1"], strict=True):
        path.write_bytes(content)
    check_distinct_checkpoints(paths[:2])
    with pytest.raises(UserError, match=r"a and .*c are identical"):
        check_distinct_checkpoints(paths)


def test_check_consistent_records_compares_openood_optimizer(tmp_path):
    records = []
    for seed, learning_rate in enumerate([0.1, 0.1, 0.5]):
        config = {"network": {"name": "resnet50"}, "dataset": {}, "seed": seed}
        config["optimizer"] = {"lr": learning_rate}
        text = "!!python/object/new:openood.utils.config.Config\n" + yaml.safe_dump(
            {"state": config}
        )
        (tmp_path / "config.yml").write_text(text)
        records.append(read_record(tmp_path / "best.ckpt"))
    check_consistent_records(records[:2], "run")
    with pytest.raises(UserError, match=r"optimizer\.lr \(0\.1 and 0\.5\)"):
        check_consistent_records(records, "run")
