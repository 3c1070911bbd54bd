"""OpenOOD's config files, read without OpenOOD: a run's config.yml, and open-set benchmarks."""

import shutil
from functools import partial

import numpy as np
import pytest
import yaml
from support import concatenate_scores

from openood_replicas import UserError, evaluate
from openood_replicas.config.yaml_files import OPENOOD_TAG, read_yaml
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.detectors.base import sample_indices
from openood_replicas.networks.checkpoint import read_record, write_record
from openood_replicas.training.settings import read_settings


class Dumper(yaml.SafeDumper):
    """Writes each section as OpenOOD does: twice, under a Python tag."""


class Section(dict):
    pass


def encode_section(dumper, section):
    items = {k: Section(v) if isinstance(v, dict) else v for k, v in section.items()}
    parts = {"state": dict(section), "dictitems": items}
    return dumper.represent_mapping(f"tag:yaml.org,2002:{OPENOOD_TAG}", parts)


Dumper.add_representer(Section, encode_section)


def create_list_section(name):
    return {
        "dataset_class": "ImglistDataset",
        "data_dir": "./data/images_classic/",
        "imglist_pth": f"./data/benchmark_imglist/cifar10/{name}.txt",
    }


def create_dataset(**changes):
    splits = {split: create_list_section(f"{split}_cifar10") for split in ("train", "val", "test")}
    sizes = {"num_classes": 10, "pre_size": 32, "image_size": 32, "interpolation": "bilinear"}
    names = {"name": "cifar10", "normalization_type": "cifar10", "split_names": list(splits)}
    return sizes | names | splits | changes


def create_open_set(val):
    osr = {"datasets": ["unknown"], "unknown": create_list_section("test_tin")}
    return {
        "ood_dataset": {"split_names": ["val", "osr"], "val": create_list_section(val), "osr": osr}
    }


@pytest.fixture
def save_run(tmp_path, checkpoint):
    """Return a function that writes a run directory and returns its checkpoint."""

    def save(**changes):
        config = {
            "dataset": create_dataset(),
            "network": {"name": "resnet18_32x32"},
            "preprocessor": {"name": "base", "randaugment": {"enable": False}},
            "exp_name": "run/s0",
            "output_dir": "./results/run/s0",
        }
        (directory := tmp_path / "results/run/s0").mkdir(parents=True, exist_ok=True)
        (directory / "config.yml").write_text(yaml.dump(Section(config | changes), Dumper=Dumper))
        return shutil.copyfile(checkpoint, directory / "best.ckpt")

    return save


@pytest.fixture
def compute_scores(data_root):
    def evaluate_scores(**options):
        fixed = {"precision": "fp32", "device": "cpu", "ood": ["tin"], "postprocessor": "ebo"}
        return concatenate_scores(evaluate(data_root=data_root, **fixed, **options).runs[0][0])

    return evaluate_scores


def test_run_config_sets_preprocessing_below_flags(save_run, compute_scores, checkpoint):
    path = save_run(dataset=create_dataset(normalization_type="cub"))
    plain, halved = (
        compute_scores(checkpoint=checkpoint),
        compute_scores(checkpoint=checkpoint, mean=0.5, std=0.5),
    )
    assert not np.allclose(plain, halved)
    np.testing.assert_array_equal(compute_scores(root=path.parents[1]), halved)
    config = path.with_name("config.yml")
    np.testing.assert_array_equal(compute_scores(checkpoint=checkpoint, id_data=config), halved)
    flags = read_record(checkpoint)["normalisation"]
    np.testing.assert_array_equal(compute_scores(root=path.parents[1], **flags), plain)
    assert (read_record(path)["id_data"], read_record(path)["recipe"]) == ("cifar10", "crop_flip")


def test_run_config_keeps_custom_lists(save_run, data_root, tmp_path):
    custom_dataset = create_dataset(train=create_list_section("val_cifar10"))
    actual = load_benchmark(read_record(save_run(dataset=custom_dataset))["id_data"], data_root)
    assert (len(actual.train), list(actual.near)) == (40, ["cifar100", "tin"])
    (directory := tmp_path / "configs/datasets/mine").mkdir(parents=True)
    (directory / "mine_osr.yml").write_text(yaml.dump(create_open_set("test_cifar10")))
    actual = load_benchmark(
        read_record(save_run(dataset=create_dataset(name="mine")))["id_data"], data_root
    )
    assert (list(actual.near), actual.far, actual.ood_val) == (["unknown"], {}, None)


@pytest.mark.parametrize(
    ("network", "arch"),
    [
        ({"name": "react_net", "backbone": {"name": "resnet50"}}, "resnet50"),
        ({"name": "densenet"}, "densenet3"),
        ({"name": "os:abort"}, None),
    ],
)
def test_run_config_names_only_builtin_architectures(save_run, network, arch):
    assert read_record(save_run(network=network)).get("arch") == arch


def test_run_config_mismatch_with_weights_is_named(save_run, compute_scores, checkpoint):
    path = save_run(network={"name": "densenet"})
    with pytest.raises(UserError, match=r"config\.yml names that network"):
        compute_scores(checkpoint=path)
    np.testing.assert_array_equal(
        compute_scores(checkpoint=path, arch="resnet18_32x32"),
        compute_scores(checkpoint=checkpoint),
    )


def test_run_config_leaves_unknown_values_unset(save_run, compute_scores, caplog):
    path = save_run(
        preprocessor={"name": "os:abort"}, dataset=create_dataset(normalization_type="new")
    )
    assert read_record(path)["recipe"] is None
    assert "for which there is no recipe" in caplog.text
    with pytest.raises(UserError, match="Add --mean and --std"):
        compute_scores(checkpoint=path)


def test_record_overrides_run_config_and_other_yaml_is_ignored(save_run):
    write_record(path := save_run(), {"arch": "resnet18_32x32_cosine"})
    assert (read_record(path)["arch"], read_record(path)["id_data"]) == (
        "resnet18_32x32_cosine",
        "cifar10",
    )
    path.with_name("config.yml").write_text("model: !!python/name:torch.nn.Linear")
    assert "id_data" not in read_record(path)


def test_run_config_rejects_code_and_inconsistent_copies(save_run, tmp_path):
    text = (config := save_run().with_name("config.yml")).read_text()
    call = f"!!python/object/apply:os.mkdir ['{tmp_path}/made']"
    for changed, message in (
        (text.replace("bilinear", call), "not valid YAML"),
        (text.replace("bilinear", "nearest", 1), "`interpolation` several times"),
    ):
        config.write_text(changed)
        with pytest.raises(UserError, match=message):
            read_yaml(config)
    assert not (tmp_path / "made").exists()


def test_run_config_can_be_retrained_with_other_seed(save_run, data_root):
    config = save_run().with_name("config.yml")
    settings, directory = read_settings([config], ["--seed", "4"], data_root)
    assert (settings.benchmark, settings.arch, directory.name) == (
        "cifar10",
        "resnet18_32x32",
        "s4",
    )


@pytest.mark.parametrize("val", ["test_cifar10", "train_cifar10", "test_tin", "val_tin"])
def test_ood_validation_requires_held_out_list(val, tmp_path, data_root):
    (tmp_path / "six.yml").write_text(yaml.dump({"dataset": create_dataset()}))
    (tmp_path / "six_osr.yml").write_text(yaml.dump(create_open_set(val)))
    for actual in map(partial(load_benchmark, data_root=data_root), tmp_path.glob("*.yml")):
        assert (len(actual.near["unknown"]), bool(actual.ood_val)) == (11, val == "val_tin")


def test_nnguide_sweeps_alpha(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_indices, "__defaults__", (5,))  # the smallest bank
    (tmp_path / "postprocessors").mkdir()

    def run_sweep(alphas):
        sweep = {"K_list": [2], "alpha_list": alphas}
        section = {"name": "nnguide", "APS_mode": True, "postprocessor_sweep": sweep}
        (tmp_path / "postprocessors/nnguide.yml").write_text(yaml.dump({"postprocessor": section}))
        return run(postprocessor="nnguide", config_root=tmp_path, sweep=True, ood="tin").runs[0][0]

    swept = run_sweep([0.05, 1.0])
    aurocs = {
        entry["val_AUROC"]: alpha for entry, alpha in zip(swept.sweep, [0.05, 1.0], strict=True)
    }
    assert len(aurocs) == 2
    np.testing.assert_array_equal(
        concatenate_scores(swept), concatenate_scores(run_sweep([aurocs[max(aurocs)]]))
    )
