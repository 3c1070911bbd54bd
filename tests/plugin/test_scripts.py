"""OpenOOD's own main.py and scripts, each in a subprocess."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from support import run_python, write_toy_medmnist

from openood_replicas import evaluate, load_classifier
from openood_replicas.cli import main
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY
from openood_replicas.networks.base import build_network
from openood_replicas.plugin.importer import find_openood_root

pytestmark = pytest.mark.openood


@pytest.fixture
def checkout(tmp_path, data_root):
    """Copy the checkout, since OpenOOD's scripts write into it."""
    directory = tmp_path / "OpenOOD"
    shutil.copytree(
        find_openood_root(), directory, ignore=shutil.ignore_patterns(".git", "data", "results")
    )
    shutil.copytree(data_root, directory / "data")
    return directory


def run_launcher(checkout, script, *arguments, **options):
    return run_python(
        "-m", "openood_replicas", "openood", script, *arguments, cwd=checkout, **options
    )


def run_pipeline(checkout, configs, flags):
    common = [
        "configs/preprocessors/base_preprocessor.yml",
        "--num_workers",
        0,
        "--merge_option",
        "merge",
    ]
    return run_launcher(checkout, "main.py", "--config", *configs, *common, *flags)


CIFAR = [f"configs/datasets/cifar10/{name}.yml" for name in ("cifar10", "cifar10_ood")]
TEST = "configs/pipelines/test/test_ood.yml"


@pytest.mark.parametrize(
    ("name", "stacked", "count"),
    [("knn", False, 8), ("ash", True, 2)],
)
@pytest.mark.slow
def test_main_matches_runner(checkout, checkpoint, run, name, stacked, count):
    network_config = "configs/networks/resnet18_32x32.yml"  # its `pretrained` is False
    configs = [*CIFAR, network_config, TEST] if stacked else [*CIFAR, TEST, network_config]
    flags = ["--network.checkpoint", checkpoint]
    if stacked:
        configs += [
            f"configs/postprocessors/{name}.yml",
            CONFIG_DIRECTORY / "postprocessors/replica.yml",
        ]
        flags += ["--postprocessor.name", f"replica_{name}", "--postprocessor.APS_mode", "False"]
        flags += ["--postprocessor.replica_args.replicas", count]
        flags += ["--postprocessor.replica_args.precision", "fp32"]
    else:
        configs += [CONFIG_DIRECTORY / f"postprocessors/replica_{name}.yml"]
        settings = "{APS_mode: False, postprocessor_args: {K: 7, precision: fp32}}"
        (checkout / "configs/postprocessors/knn.yml").write_text(f"postprocessor: {settings}")
    run_pipeline(checkout, configs, flags)
    [saved] = checkout.glob("results/**/scores/tin.npz")
    assert (f"replica_{name}_n{count}" in str(saved)) == (count != 8)
    report = run(postprocessor=f"replica_{name}", replicas=count, config_root=checkout / "configs")
    np.testing.assert_allclose(
        np.load(saved)["conf"], report.runs[0][1].sets["near/tin"].conf, rtol=1e-3, atol=1e-5
    )


@pytest.mark.slow
def test_eval_ood_script_matches_runner_and_detects_new_settings(checkout, tmp_path):
    for name in ("openood_run", "native_run"):
        (tmp_path / name / "s0").mkdir(parents=True)
        torch.manual_seed(0)
        torch.save(
            build_network("resnet18_32x32", 10).state_dict(), tmp_path / name / "s0/best.ckpt"
        )
    flags = ["--postprocessor", "replica_mls", "--save-csv", "--save-score", "--fsood"]
    for seed in (1, 0):
        settings = (
            f"postprocessor: {{replica_args: {{replicas: 1, seed: {seed}, precision: fp32}}}}"
        )
        (checkout / "configs/postprocessors/replica.yml").write_text(settings)
        run_launcher(checkout, "scripts/eval_ood.py", "--root", "../openood_run", *flags)
    assert (tmp_path / "openood_run/s0/scores/replica_mls.old1.pkl").exists()
    path_flags = ["--data-root", checkout / "data", "--config-root", checkout / "configs"]
    assert not main(["eval", "--root", str(tmp_path / "native_run"), *map(str, path_flags), *flags])
    expected = pickle.loads((tmp_path / "openood_run/s0/scores/replica_mls.pkl").read_bytes())
    actual = pickle.loads((tmp_path / "native_run/s0/scores/replica_mls_n1.pkl").read_bytes())
    torch.testing.assert_close(actual, expected)
    tables = (
        tmp_path / "native_run/fsood/replica_mls_n1.csv",
        tmp_path / "openood_run/fsood/replica_mls.csv",
    )
    actual, expected = (
        [line.split(",") for line in path.read_text().splitlines()] for path in tables
    )
    if "CCR_1" in expected[0]:  # v1.5 has more columns, and its own FPR@95
        actual, expected = (
            [[row[0], row[2], row[-1]] for row in table] for table in (actual, expected)
        )
    assert actual == expected


@pytest.mark.slow
def test_pipelines_train_and_test_cosine_network_on_pathmnist(checkout):
    write_toy_medmnist(checkout / "data")
    data, network = (
        CONFIG_DIRECTORY / "datasets/pathmnist",
        CONFIG_DIRECTORY / "networks/resnet18_32x32_cosine.yml",
    )
    configs = [data / "pathmnist.yml", network, "configs/pipelines/train/baseline.yml"]
    run_pipeline(
        checkout, configs, ["--optimizer.num_epochs", 1, "--network.temperature", "0.2:float"]
    )
    [trained] = checkout.glob("results/*/s0/best.ckpt")
    assert load_classifier(trained).fc.temperature == 0.2
    sets = "ood_dataset: {nearood: {datasets: [bloodmnist]}, farood: {datasets: [breastmnist]}}"
    (checkout / "some.yml").write_text(sets + "\npostprocessor: {replica_args: {precision: fp32}}")
    configs = [data / "pathmnist.yml", data / "pathmnist_ood.yml", network, TEST]
    run_pipeline(
        checkout,
        [*configs, CONFIG_DIRECTORY / "postprocessors/replica_ebo.yml", "some.yml"],
        ["--network.checkpoint", trained],
    )
    [saved] = checkout.glob("results/**/scores/breastmnist.npz")
    options = {"data_root": checkout / "data", "ood": ["breastmnist"], "precision": "fp32"}
    result = evaluate(
        None, "pathmnist", checkpoint=trained, postprocessor="replica_ebo", **options
    ).runs[0][1]
    np.testing.assert_allclose(
        np.load(saved)["conf"], result.sets["far/breastmnist"].conf, atol=1e-5
    )


SPAWNING_SCRIPT = """
import torch.multiprocessing as mp
from openood.evaluation_api.postprocessor import postprocessors

def work(rank):
    print("registered", "replica_knn" in postprocessors)

if __name__ == "__main__":
    mp.spawn(work, nprocs=1)
"""


@pytest.mark.slow
def test_spawned_process_is_registered(tmp_path):
    (tmp_path / "spawning.py").write_text(SPAWNING_SCRIPT)
    assert "registered True" in run_launcher(tmp_path, "spawning.py").stdout


@pytest.mark.slow
def test_openood_imports_without_optional_packages():
    code = """
import sys
from openood_replicas.plugin import importer
sys.modules.update(dict.fromkeys(set(importer.OPTIONAL_PACKAGES) - {"pandas"}))
from openood_replicas.cli import main
main(["doctor"])
"""
    output = run_python("-c", code).stdout
    assert "Missing libmr, for openmax" in output
    assert "pip install six" in output
