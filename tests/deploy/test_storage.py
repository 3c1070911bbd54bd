"""Saving and loading a detector."""

import json

import pytest
import safetensors.torch
import torch
from support import run_python

from openood_replicas import UserError, load_detector
from openood_replicas.detectors.base import DETECTORS


@pytest.mark.parametrize("name", DETECTORS)
def test_save_preserves_verdicts(name, fit_toy_detector, image_paths, tmp_path):
    detector = fit_toy_detector(f"replica_{name}", replicas=2, early_stop=name == "knn")
    detector.save(tmp_path / "d.safetensors")
    assert load_detector(tmp_path / "d.safetensors")(image_paths[:9]) == detector(image_paths[:9])


def test_load_rejects_damaged_or_newer_file(toy_detector_path, tmp_path):
    content = bytearray(toy_detector_path.read_bytes())
    content[-50] ^= 1
    (path := tmp_path / "d.safetensors").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        load_detector(path)
    safetensors.torch.save_file({}, path, {"format_version": "4", "settings": json.dumps({})})
    with pytest.raises(UserError, match="newer release"):
        load_detector(path)


def test_load_requires_arch_for_custom_network(fit_toy_detector, net, image_paths, tmp_path):
    detector = fit_toy_detector("msp", network=torch.nn.Sequential(net), checkpoint=None)
    detector.save(path := tmp_path / "d.safetensors")
    with pytest.raises(UserError, match="as --arch"):
        load_detector(path)
    actual = load_detector(path, arch=torch.nn.Sequential(net))(image_paths[0])
    assert actual == detector(image_paths[0])


def test_load_requires_arch_for_hooked_network(fit_toy_detector, net, image_paths, tmp_path):
    net.layer4.register_forward_hook(lambda module, inputs, output: output.clamp(max=0.1))
    detector = fit_toy_detector("mds", network=net, checkpoint=None, false_alarm_rate=0.1)
    detector.save(path := tmp_path / "d.safetensors")
    with pytest.raises(UserError, match="hooks"):
        load_detector(path)
    assert load_detector(path, arch=net)(image_paths[0]) == detector(image_paths[0])


def test_save_ignores_later_weight_changes(fit_toy_detector, net, image_paths, tmp_path):
    detector = fit_toy_detector("mds", network=net, checkpoint=None, false_alarm_rate=0.1)
    expected = detector(image_paths[:3])
    net.conv1.weight.data.neg_()
    detector.save(path := tmp_path / "d.safetensors")
    assert load_detector(path)(image_paths[:3]) == expected


def test_score_of_one_image_imports_no_slow_library(toy_detector_path, image_paths):
    arguments = ["score", toy_detector_path, image_paths[0]]
    process = run_python("-X", "importtime", "-m", "openood_replicas", *arguments)
    modules = {line.rpartition("| ")[2].strip() for line in process.stderr.splitlines()}
    assert image_paths[0] in process.stdout and "torch" in modules
    assert not modules & {"timm", "torchvision", "scipy", "sklearn", "sympy", "torch._dynamo"}
