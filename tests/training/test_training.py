"""The `train` command, its settings, and resumption."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from released import toy
from support import TWO_PROCESSES, run_python

from openood_replicas import UserError, evaluate, load_classifier
from openood_replicas.cli import main
from openood_replicas.config.yaml_files import list_builtin_configs
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.networks.base import build_network
from openood_replicas.networks.checkpoint import write_record
from openood_replicas.training import batches
from openood_replicas.training.run_directory import RECORD_KEY, RunDirectory
from openood_replicas.training.settings import read_settings
from openood_replicas.training.start import _replace_head_weights, create_initial_model
from openood_replicas.training.trainer import Trainer, _choose_memory_format, compute_lr_factor


def create_command(directory, *extra, epochs=2):
    flags = f"--config demo --device cpu --precision fp32 --optimizer.num_epochs {epochs}"
    sizes = "--network.width 4 --dataset.train.batch_size 128 --exp_name s0"
    return [
        "train",
        *flags.split(),
        *sizes.split(),
        "--output_dir",
        str(directory),
        *map(str, extra),
    ]


def read_history(directory):
    return [json.loads(line) for line in (directory / "s0/metrics.jsonl").read_text().splitlines()]


def test_train_records_settings_for_evaluation(tmp_path):
    flags = "--network.name resnet18_32x32_cosine --network.temperature 2e-1 --dataset.std 0.4"
    assert not main(
        create_command(tmp_path, *flags.split(), "--preprocessor.name", "identity", epochs=12)
    )
    assert read_history(tmp_path)[-1]["val_acc"] > 80
    report = evaluate(root=tmp_path, postprocessor="replica_cod", replicas=1)
    [run] = report.provenance["runs"]
    assert (run["temperature"], run["preprocessing"]["std"]) == (0.2, (0.4,) * 3)
    assert run["results"][1]["recipe"]["name"] == "identity" and report.rows[0]["ACC"] > 80


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_run")
    assert not main(create_command(directory))
    return directory


def assert_runs_equal(actual_directory, expected_directory):
    directories = actual_directory, expected_directory
    actual, expected = (torch.load(directory / "s0/best.ckpt") for directory in directories)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert read_history(actual_directory)[1]["loss"] == read_history(expected_directory)[1]["loss"]


@pytest.mark.parametrize("interrupted_save", [2, 3])
def test_train_resumes_to_identical_weights(reference_run, tmp_path, monkeypatch, interrupted_save):
    save_numbers, save_state = itertools.count(1), RunDirectory.save_state

    def save_or_interrupt(*arguments):
        if next(save_numbers) == interrupted_save:
            raise KeyboardInterrupt
        save_state(*arguments)

    monkeypatch.setattr(RunDirectory, "save_state", save_or_interrupt)
    assert main(create_command(tmp_path)) == 130
    assert main(create_command(tmp_path)) == 0
    assert_runs_equal(tmp_path, reference_run)


def test_train_keeps_best_and_last_epoch(tmp_path, monkeypatch):
    accuracies = iter([90, 80])
    monkeypatch.setattr(Trainer, "_compute_accuracy", lambda _: next(accuracies))
    main(create_command(tmp_path))
    best, last = (load_classifier(tmp_path / f"s0/{name}.ckpt") for name in ("best", "last"))
    assert last.bn1.num_batches_tracked == 2 * best.bn1.num_batches_tracked > 0
    assert last.training_record == best.training_record


def test_train_rejects_directory_of_other_run(tmp_path, fails):
    main(create_command(tmp_path, epochs=1))
    assert "another lr (0.1, not 0.01)" in fails(
        *create_command(tmp_path, "--optimizer.lr", 0.01, epochs=1)
    )
    recipe = ["--preprocessor.name", tmp_path / "recipe.yml", "--exp_name", "other"]
    (tmp_path / "recipe.yml").write_text("steps: [flip]")
    main(create_command(tmp_path, *recipe, epochs=1))
    (tmp_path / "recipe.yml").write_text("steps: [crop]")
    assert "another recipe" in fails(*create_command(tmp_path, *recipe, epochs=1))
    (tmp_path / "s0/last.safetensors").unlink()
    assert "from another run" in fails(*create_command(tmp_path, epochs=1))


@pytest.mark.parametrize(
    ("arch", "trained_prefixes"),
    [("resnet18_32x32", ("layer4.",)), ("densenet3", ("block3.", "bn1."))],
)
def test_finetuning_changes_only_last_stage(tmp_path, data_root, arch, trained_prefixes):
    before = build_network(arch, 6, 4).state_dict()
    torch.save(before, tmp_path / "linear.ckpt")
    flags = f"--network.name {arch} --trainer.name finetune"
    main(
        create_command(
            tmp_path, *flags.split(), "--network.checkpoint", tmp_path / "linear.ckpt", epochs=1
        )
    )
    after = load_classifier(tmp_path / "s0/best.ckpt").state_dict()
    assert "fc.bias" not in after
    changed = {key for key in after if not torch.equal(after[key], before[key])}
    assert all(key.startswith((*trained_prefixes, "fc.")) for key in changed)
    assert {
        key for key in after if key.startswith(trained_prefixes) and "running_mean" in key
    } & changed


@pytest.mark.parametrize(
    ("classes", "flags", "keeps_head"),
    [
        (10, [], True),
        (7, [], False),
        (10, ["--network.name=resnet18_32x32_cosine"], False),
        (10, ["--trainer.name=finetune"], False),
    ],
)
def test_initial_model_keeps_only_matching_head(tmp_path, classes, flags, keeps_head):
    source = build_network("resnet18_32x32", classes, 2)
    source.fc.weight.data.fill_(3)
    torch.save(source.state_dict(), tmp_path / "start.ckpt")
    flags = [f"--network.checkpoint={tmp_path / 'start.ckpt'}", *flags]
    settings, _ = read_settings([], flags, tmp_path)
    network = create_initial_model(settings, load_benchmark("cifar10", only=())).network
    assert torch.equal(network.conv1.weight, source.conv1.weight)
    assert (network.fc.weight == 3).all() == keeps_head


def test_initial_model_keeps_temperature_and_width(tmp_path):
    source, path = build_network("resnet18_32x32_cosine", 10, 2), tmp_path / "start.ckpt"
    torch.save(source.state_dict(), path)
    write_record(path, {"arch": source.arch, "temperature": 0.02})

    def create_network(*flags):
        flags = [f"--network.checkpoint={path}", f"--network.name={source.arch}", *flags]
        settings, _ = read_settings([], flags, tmp_path)
        return create_initial_model(settings, load_benchmark("cifar10", only=())).network

    assert create_network().fc.temperature == 0.02
    with pytest.raises(UserError, match="width 2, not 4"):
        create_network("--network.width=4")


def test_read_settings_uses_checkpoint_unless_pretrained_is_false(tmp_path):
    (path := tmp_path / "own.yml").write_text("network: {checkpoint: a.ckpt}")
    assert read_settings([path], [], tmp_path)[0].start_from == "a.ckpt"
    assert (
        read_settings([list_builtin_configs("networks")["densenet3"]], [], tmp_path)[0].start_from
        is None
    )


def test_eval_rejects_seeds_with_different_optimization(tmp_path, fails):
    main(create_command(tmp_path, epochs=1))
    main(create_command(tmp_path, "--exp_name", "s1", "--optimizer.schedule", "step", epochs=1))
    assert "differ in schedule" in fails("eval", "--root", tmp_path)


@pytest.mark.parametrize(("width", "is_contiguous"), [(8, True), (16, False)])
def test_narrow_network_uses_contiguous_format(width, is_contiguous):
    assert (
        _choose_memory_format(build_network("resnet18_32x32", 2, width)) == torch.contiguous_format
    ) == is_contiguous


@torch.no_grad()
def test_timm_mobilenet_weights_give_same_features():
    import timm

    timm_network, network = timm.create_model("mobilenetv2_100"), build_network("mobilenet_v2", 9)
    images = torch.randn(8, 3, 64, 64)
    for _ in range(3):
        timm_network(images)
    network.load_state_dict(_replace_head_weights(network, timm_network.state_dict()))
    expected = timm_network.eval().forward_features(images).mean((2, 3))
    torch.testing.assert_close(network.eval()(images, True)[1], expected, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_train_runs_in_two_processes(tmp_path):
    run_python(*TWO_PROCESSES, "-m", "openood_replicas", *create_command(tmp_path, epochs=12))
    assert len(read_history(tmp_path)) == 12 and read_history(tmp_path)[-1]["val_acc"] > 80


def test_builtin_configs_match_paper():
    configs, weights = ["cod_densenet3", "cod_finetune"], ["--network.checkpoint=a.ckpt"]
    settings, directory = read_settings(configs, weights, Path())
    assert (settings.epochs, settings.lr, settings.batch_size, settings.weight_decay) == (
        20,
        0.5,
        64,
        1e-4,
    )
    assert directory == Path("results/cifar10_densenet3_cosine_finetune_e20_lr0.5_default/s0")
    assert [compute_lr_factor("step", x) for x in (0.49, 0.5, 0.75)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    for name in list_builtin_configs("pipelines/train"):
        assert read_settings([name], weights, Path())[0].epochs > 1


def test_train_suggests_mistyped_key(tmp_path, fails):
    assert "Did you mean 'num_epochs'" in fails(
        *create_command(tmp_path, "--optimizer.num_epoch", 3)
    )
    assert "use dataset.size" in fails(*create_command(tmp_path, "--dataset.image_size", 64))


def test_train_rejects_changed_images(tmp_path, data_root, fails):
    root = shutil.copytree(data_root, tmp_path / "data")
    train = create_command(tmp_path, "--dataset.name", "cifar10", "--data-root", root, epochs=1)
    assert not main(train)
    images = root / "images_classic/cifar10/train"
    shutil.copy(images / "10.png", images / "0.png")
    assert "another training set" in fails(*train)


def test_train_gives_same_weights_from_streamed_batches(reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_RESIDENT_BYTES", 0)
    assert not main(create_command(tmp_path))
    assert_runs_equal(tmp_path, reference_run)


def test_train_rejects_damaged_state(tmp_path, fails):
    (tmp_path / "s0").mkdir()
    (tmp_path / "s0/last.safetensors").write_bytes(b"truncated")
    assert "is damaged" in fails(*create_command(tmp_path))


def test_version_0_1_run_resumes_with_unknown_normalization_type(tmp_path, data_root, fails):
    """Version 0.1.0 took a mean and std of 0.5 for it, and it is now an error in a new run."""
    config = yaml.safe_load((toy.RELEASED_DIRECTORY / "dataset.yml").read_text())
    command = create_command(tmp_path, "--data-root", data_root, epochs=1)
    command.insert(command.index("demo") + 1, str(tmp_path / "dataset.yml"))
    (tmp_path / "dataset.yml").write_text(
        yaml.safe_dump(config).replace("type: cells", "type: mnist")
    )
    assert not main(command)  # OpenOOD's `mnist` has a mean and std of 0.5 too
    directory = RunDirectory(tmp_path / "s0")
    progress = directory.read_progress()
    del progress["settings"][RECORD_KEY]["framing"]["pixel_rules"]
    directory.save_state(directory.read_tensors(), progress)
    (tmp_path / "dataset.yml").write_text(yaml.safe_dump(config))

    for _ in range(2):  # a resumed run can be resumed again
        assert not main(command)

    record = load_classifier(directory.best_path).training_record
    assert record["normalisation"] == {"mean": [0.5] * 3, "std": [0.5] * 3}
    assert record["framing"]["pixel_rules"] == "v1"
    assert "another lr" in fails(*command, "--optimizer.lr", 0.01)
    assert "--mean and --std" in fails(*command, "--exp_name", "new")
