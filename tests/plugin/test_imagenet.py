"""ImageNet's data directory as OpenOOD downloads it: a training list without its images."""

import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import concatenate_scores

from openood_replicas import ReplicaMedian, UserError, evaluate, register
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, read_yaml
from openood_replicas.data.loaders import Preprocessor
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.networks.base import build_network
from openood_replicas.plugin import launcher
from openood_replicas.plugin.importer import find_openood_configs, find_openood_root
from openood_replicas.plugin.networks import script_record

pytestmark = pytest.mark.openood


def write_imagenet(root, name, train=0):
    config, generator = (
        read_yaml(CONFIG_DIRECTORY / f"benchmarks/{name}.yml"),
        np.random.default_rng(0),
    )
    for archive in read_yaml(CONFIG_DIRECTORY / "archives.yml"):
        (root / archive).mkdir(parents=True, exist_ok=True)
        (root / archive / Path(archive).name).touch()  # or OpenOOD would download it
    entries = [(key, config[key]) for key in ("train", "val", "test", "ood_val")]
    entries += [(key, entry) for key in ("near", "far", "csid") for entry in config[key].values()]
    for key, entry in entries:
        path = root / entry["list"]
        count = {"train": train or 3, "val": 3, "test": 3}.get(key, 1)
        names = [f"{path.stem}_{index}.jpg" for index in range(count)]
        label = 0 if key in ("train", "val", "test", "csid") else -1
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{name} {label}\n" for name in names))
        for file in names if key != "train" or train else ():
            image = Image.fromarray(generator.integers(0, 256, (5, 6, 3), np.uint8))
            image.resize((300, 250)).save(root / entry["images"] / file)
    return root


def create_narrow_network(classes=1000, seed=0):
    """Update the BatchNorm statistics, without which all images get nearly the same score."""
    torch.manual_seed(seed)
    network = build_network("resnet18_32x32", classes, width=4)
    with torch.no_grad():
        for _ in range(30):
            network(torch.randn(8, 3, 1, 1).expand(-1, -1, 8, 8))
    return network.eval()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_imagenet(tmp_path_factory.mktemp("data"), "imagenet200")


@pytest.fixture(scope="module")
def network():
    register()
    return create_narrow_network(200)


def create_evaluator(network, directory, name, configs=None):
    from openood.evaluation_api import Evaluator

    directories = str(directory), str(configs or find_openood_configs())
    return Evaluator(network.cuda(), "imagenet200", *directories, None, name, num_workers=0)


def compute_scores(evaluator):
    evaluator.eval_ood(progress=False)
    groups = evaluator.scores["ood"]
    sets = [evaluator.scores["id"]["test"], *groups["near"].values(), *groups["far"].values()]
    return np.concatenate([scores[1] for scores in sets])


@pytest.mark.parametrize("name", ["replica_ash", "replica_react", "scale"])
def test_openood_methods_need_no_training_images(directory, network, name, tmp_path):
    assert not any(directory.rglob("train_*.jpg")) and any(directory.rglob("train_*.txt"))
    expected = compute_scores(
        create_evaluator(network, directory, base := name.removeprefix("replica_"))
    )
    options = {"replicas": 1, "augment": "identity", "precision": "fp32"}
    report = evaluate(network, "imagenet200", data_root=directory, postprocessor=name, **options)
    assert {r.postprocessor for r in report.runs[0]} == {base, name} and np.ptp(expected) > 1e-3
    for result in report.runs[0]:
        np.testing.assert_allclose(concatenate_scores(result), expected, rtol=1e-5)
    if name != base:
        (configs := tmp_path / "postprocessors").mkdir()
        shutil.copy(find_openood_configs() / f"postprocessors/{base}.yml", configs)
        (configs / "replica.yml").write_text(f"postprocessor: {{replica_args: {options}}}")
        actual = compute_scores(create_evaluator(network, directory, name, tmp_path))
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["replica_knn", "vim", "replica_vim"])
def test_missing_training_set_error_names_method(directory, network, name):
    message = f"{name.removeprefix('replica_')} reads the .*train.* missing"
    with pytest.raises(UserError, match=message):
        create_evaluator(network, directory, name)
    with pytest.raises(UserError, match=message):
        evaluate(network, "imagenet200", data_root=directory, postprocessor=name)


@pytest.mark.parametrize(("name", "is_read"), [("ash", False), ("vim", True)])
def test_provenance_hashes_training_set_only_if_read(run, name, is_read):
    train = run(postprocessor=name, ood=["tin"]).provenance["sets"]["train"]
    assert train["images"] == 240 and ("sha256" in train) == is_read


def test_imagenet_script_runs_replicas_and_detects_new_weights(tmp_path, monkeypatch):
    register()
    from openood import networks

    script = tmp_path / "scripts/eval_ood_imagenet.py"
    script.parent.mkdir()
    source = (find_openood_root() / "scripts" / script.name).read_text()
    script.write_text(source.replace("num_workers=8", "num_workers=0"))
    configs = shutil.copytree(
        find_openood_configs() / "postprocessors", tmp_path / "configs/postprocessors"
    )
    (configs / "knn.yml").write_text("postprocessor: {APS_mode: False, postprocessor_args: {K: 2}}")
    (configs / "replica.yml").write_text(
        "postprocessor: {replica_args: {replicas: 1, precision: fp32}}"
    )
    data, checkpoint = write_imagenet(tmp_path / "data", "imagenet", train=4), tmp_path / "net.pth"
    monkeypatch.setattr(networks, "ResNet50", create_narrow_network)
    monkeypatch.setenv("OPENOOD_REPLICAS_SCRIPT", "")
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    flags = ["--ckpt-path", str(checkpoint), "--save-csv", "--save-score", "--postprocessor"]
    for seed in (0, 1, 1):  # the last run reloads what the second saved
        torch.save((network := create_narrow_network(seed=seed)).state_dict(), checkpoint)
        launcher.run_script(script, [*flags, "replica_knn"])
    assert not script_record
    renamed = sorted(path.parent.name for path in tmp_path.glob("*/replica_knn.old?.[pc][ks][lv]"))
    assert renamed == ["ood", "postprocessors", "scores"]
    actual = pickle.loads((tmp_path / "scores/replica_knn.pkl").read_bytes())["id"]["test"][1]
    options = {"data_root": data, "config_root": configs.parent, "postprocessor": "replica_knn"}
    expected = evaluate(network, "imagenet", **options).runs[0][1].sets["test"].conf
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-5)  # it shuffles
    assert np.ptp(expected) > 1e-3
    with pytest.raises(UserError, match="only under that exact name"):
        launcher.run_script(script, [*flags, "replica_godin"])


def test_evaluator_accepts_network_preprocessor(directory, network):
    from openood.evaluation_api import Evaluator

    mean, std = [0.4] * 3, [0.3] * 3
    preprocessor = Preprocessor(ResizeCrop(256, 224), Normalization(mean, std))
    options = {"augment": "flip", "precision": "fp32"}
    create = partial(Evaluator, network.cuda(), "imagenet200", str(directory), num_workers=0)
    evaluator = create(preprocessor=preprocessor, postprocessor=ReplicaMedian("mls", 2, **options))
    evaluator.eval_ood(fsood=True, progress=False)
    options |= {"data_root": directory, "mean": mean, "std": std, "fsood": True, "replicas": 2}
    expected = (
        evaluate(network, "imagenet200", postprocessor="replica_mls", **options).runs[0][-1].sets
    )
    actual = {
        "test": evaluator.scores["id"]["test"],
        "csid/imagenet_c": evaluator.scores["csid"]["imagenet_c"],
    }
    for name, (_, scores, _) in actual.items():
        np.testing.assert_allclose(scores, expected[name].conf, rtol=1e-5)
    with pytest.raises(UserError, match="must be a Compose that ends in Normalize"):
        create(preprocessor=lambda image: preprocessor(image), postprocessor_name="replica_mls")
