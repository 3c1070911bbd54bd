"""The `reproduce` command: each built-in experiment, at a reduced size."""

import json
import shutil

import pytest
from support import write_toy_medmnist

from openood_replicas.cli import main
from openood_replicas.cli.train import format_flags, load_experiment
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, list_builtin_configs, read_yaml
from openood_replicas.reporting import page
from openood_replicas.training.settings import read_settings

NARROW_NETWORK_FLAGS = "--optimizer.num_epochs 1 --network.width 8 --precision fp32"
SMALL_PATHMNIST_FLAGS = "--optimizer.num_epochs 1 --dataset.size 28 --precision fp32"
REDUCED_EXPERIMENTS = {  # the variant, and the flags for `train` and `eval`
    "replicas_cifar10": (None, NARROW_NETWORK_FLAGS, ""),
    "replicas_pathmnist": ("augmented", SMALL_PATHMNIST_FLAGS, "--size 28 --replicas 2"),
    "replicas_augmix_severity": ("3", SMALL_PATHMNIST_FLAGS, "--size 28 --replicas 2"),
    "replicas_pixel_flips": ("16", NARROW_NETWORK_FLAGS, ""),
    "cod_imagenet30": (None, "--optimizer.num_epochs 1 --precision fp32", ""),
}


@pytest.fixture(scope="module")
def experiment_data_root(tmp_path_factory, data_root):
    root = shutil.copytree(data_root, tmp_path_factory.mktemp("papers") / "data")
    write_toy_medmnist(root)
    image_path = root / "images_classic/svhn/test/0.png"
    for name in ("cifar10_cod", "pathmnist", "imagenet30"):
        for entry in read_yaml(CONFIG_DIRECTORY / f"benchmarks/{name}.yml")["far"].values():
            if isinstance(entry, str):
                (root / entry).mkdir(parents=True, exist_ok=True)
                shutil.copy(image_path, root / entry)
    for index, split in enumerate(["train"] * 3 + ["test"]):
        (directory := root / f"images_largescale/imagenet30/{split}/c{index % 2}").mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(root / f"images_classic/cifar10/train/{index}.png", directory)
    return root


@pytest.mark.parametrize("name", sorted(set(list_builtin_configs("experiments")) - {"leaderboard"}))
@pytest.mark.slow
def test_reproduce_runs_builtin_experiment(
    name, experiment_data_root, tmp_path_factory, monkeypatch
):
    experiment = load_experiment(name)
    for variant in experiment.list_variants():
        for stage in experiment.train:
            _, *arguments = format_flags(stage, **variant, checkpoint="best.ckpt")
            config_count = next(
                (i for i, word in enumerate(arguments) if word[0] == "-"), len(arguments)
            )
            read_settings(arguments[:config_count], arguments[config_count:], experiment_data_root)
    monkeypatch.setattr(page, "iter_figures", lambda report: [])  # slow, and tested with `report`
    only, train_flags, eval_flags = REDUCED_EXPERIMENTS.get(
        name, ("cifar10_cod", NARROW_NETWORK_FLAGS, "")
    )
    output = tmp_path_factory.getbasetemp() / "run #1"  # shared, as the trained networks are
    flags = ["--data-root", str(experiment_data_root), "--output", str(output), "--seeds", "1"]
    flags += [f"--train-flags={train_flags}", f"--eval-flags={eval_flags}"]
    if only:
        flags += ["--only", only]
    assert not main(["reproduce", name, *flags])
    [results] = (output / name).glob("*.json")
    last = json.loads(results.read_bytes())["rows"][-1]
    summary = (output / name / "summary.md").read_text("utf-8")
    assert f"{last['AUROC']:.2f}" in summary and "checkpoints" in summary
    assert not last["replicas"] or f"{last['AUROC_gain_interval'][1]:+.2f}" in summary
    assert (output / name / "strength.pdf").exists() == (only or "").isdigit()


def test_reproduce_reports_missing_set_before_training(fails, data_root, tmp_path):
    message = fails("reproduce", "replicas_cifar10", "--data-root", data_root, "-o", tmp_path)
    assert "isun, lsun_crop" in message
    assert not list(tmp_path.iterdir())


def test_reproduce_rejects_extra_seed_directory(fails, experiment_data_root, tmp_path):
    (tmp_path / "run/s1").mkdir(parents=True)
    flags = [
        "--seeds",
        1,
        "--only",
        "cifar10_cod",
        f"--train-flags={NARROW_NETWORK_FLAGS} --exp_name run/s0",
    ]
    path_flags = ["--data-root", experiment_data_root, "-o", tmp_path]
    assert "also holds s1" in fails("reproduce", "cod_resnet34", *flags, *path_flags)
    assert not (tmp_path / "run/s0").exists()
