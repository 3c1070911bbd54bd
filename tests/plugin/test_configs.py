"""Every dataset and postprocessor file that OpenOOD ships, and what its forks change."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

from openood_replicas import UserError, register
from openood_replicas.cli import main
from openood_replicas.config.postprocessors import find_section
from openood_replicas.config.yaml_files import (
    CONFIG_DIRECTORY,
    OPENOOD_LAUNCH,
    merge_configs,
    read_yaml,
    resolve_references,
)
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.benchmark_config import find_benchmark_config
from openood_replicas.plugin import factory, importer, launcher, networks, registration
from openood_replicas.plugin.importer import find_openood_configs
from openood_replicas.plugin.loaders import get_clean_loaders

pytestmark = pytest.mark.openood

OUT_OF_SCOPE = {
    "double_label": "is for MOS",
    "mvtec": "is for anomaly detection",
    "aircraft": "lacks the key 'hardood', which OpenOOD needs too",
    "covid": "lacks the key 'pre_size', which OpenOOD needs too",
}
NO_POSTPROCESSOR = {"rot": "rotpred"}


@pytest.fixture(autouse=True)
def register_plugin():
    register()


def test_openood_dataset_files_load_or_give_reason(tmp_path):
    paths = sorted(find_openood_configs().glob("datasets/**/*.y*ml"))
    assert len(paths) > 60
    for path in paths:
        name = str(path.relative_to(find_openood_configs()))
        if reasons := [reason for word, reason in OUT_OF_SCOPE.items() if word in name]:
            with pytest.raises(UserError, match=reasons[0]):
                find_benchmark_config(path, tmp_path)
            continue
        config = find_benchmark_config(path, tmp_path)[0]
        assert load_benchmark(config, only=()).normalization and config["near"], name
        assert config["ood_val"] not in [config["train"], config["val"], config["test"]], name


def test_openood_postprocessor_files_load_or_give_reason(tmp_path):
    from openood.postprocessors import get_postprocessor
    from openood.utils import Config

    paths = sorted(find_openood_configs().glob("postprocessors/**/*.y*ml"))
    assert len(paths) > 50
    (tmp_path / "postprocessors").mkdir()
    for path in paths:
        name = read_yaml(path)["postprocessor"]["name"]
        name = path.stem if path.stem in factory.get_registry() else name
        (tmp_path / f"postprocessors/{name}.yml").write_bytes(path.read_bytes())
        section = find_section(f"replica_{name}", [tmp_path])
        network = {"name": (section.get("postprocessor_args") or {}).get("network_name")}
        config = Config(postprocessor=section, dataset={"name": "cifar10"}, network=network)
        if name in NO_POSTPROCESSOR:
            with pytest.raises(UserError, match=NO_POSTPROCESSOR[name]):
                get_postprocessor(config)
        else:
            assert get_postprocessor(config).replicas == 8, path


@pytest.fixture
def open_set_config(data_root):
    """Return OpenOOD's open-set config, with the paths of the toy lists."""
    from openood.utils import Config

    files = sorted(find_openood_configs().glob("datasets/osr_cifar6/*seed1*"))
    config = merge_configs(
        OPENOOD_LAUNCH, *map(read_yaml, files), {"preprocessor": {"name": "base"}}
    )
    text = yaml.dump(resolve_references(config, config)).replace("./data", str(data_root))
    text = re.sub(r"osr_cifar6/\S+_ood_\S+", "cifar10/test_tin.txt", text)
    text = re.sub(r"osr_cifar6/(\w+)/\S+", r"cifar10/\1_cifar10.txt", text)
    return Config(yaml.safe_load(text.replace("num_classes: 6", "num_classes: 10")))


def test_open_set_run_fits_on_clean_images_without_sweep(open_set_config, net, caplog):
    from openood.datasets import get_dataloader, get_ood_dataloader
    from openood.postprocessors import get_postprocessor
    from openood.utils import Config

    open_set_config.postprocessor = Config(find_section("knn", []))
    assert "val" in get_ood_dataloader(open_set_config)  # unchanged for OpenOOD's own methods
    open_set_config.postprocessor.name = "replica_knn"
    loaders = get_dataloader(open_set_config), get_ood_dataloader(open_set_config)
    get_postprocessor(open_set_config).setup(net, *loaders)
    assert "No sweep for knn" in caplog.text
    first, second = (next(iter(get_clean_loaders(*loaders)["train"]))["data"] for _ in range(2))
    assert torch.equal(first, second)


def test_read_yaml_reads_dumped_openood_config(open_set_config, tmp_path):
    (tmp_path / "config.yml").write_text(yaml.dump(open_set_config))
    assert read_yaml(tmp_path / "config.yml") == open_set_config.__getstate__()


def test_evaluator_factory_returns_config_for_forks(tmp_path):
    def create_in_fork(*arguments):
        return SimpleNamespace(), {}

    postprocessor, config = registration._create_evaluator_postprocessor(
        create_in_fork, tmp_path, "replica_ebo", "midog"
    )
    assert (postprocessor.replicas, config.dataset.name) == (8, "midog")


def create_pipeline_config(pipeline, checkpoint):
    """Return the config that results when the network's file follows the pipeline's."""
    from openood.utils.config import Config, merge_configs

    paths = find_openood_configs() / pipeline, CONFIG_DIRECTORY / "networks/resnet34_32x32.yml"
    config = merge_configs(*(Config(str(path)) for path in paths))
    config.parse_args(["--network.checkpoint", str(checkpoint)])
    assert not config.network.pretrained
    return config


@pytest.mark.parametrize(
    ("pipeline", "flags", "expected"),
    [
        ("pipelines/test/test_ood.yml", [], True),
        ("pipelines/test/test_acc.yml", [], True),
        ("pipelines/test/test_ood.yml", ["--network.pretrained", "False"], False),
        ("pipelines/train/baseline.yml", [], False),
    ],
)
def test_pipeline_loads_checkpoint_in_any_file_order(
    pipeline, flags, expected, checkpoint, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["main.py", *flags])
    config = create_pipeline_config(pipeline, checkpoint)
    networks.enable_checkpoint_loading(config)
    assert config.network.pretrained == expected


def test_pipeline_rejects_missing_checkpoint():
    from openood.pipelines import get_pipeline

    with pytest.raises(UserError, match="must name an existing file, got none"):
        get_pipeline(create_pipeline_config("pipelines/test/test_ood.yml", "none"))


def test_register_rejects_fork_with_renamed_internals(monkeypatch):
    from openood.evaluation_api import datasets

    monkeypatch.delattr(datasets, "DATA_INFO")
    with pytest.raises(UserError, match=r"(?s)not compatible: .*DATA_INFO.*OPENOOD_ROOT"):
        register.__wrapped__()


def test_commands_explain_installation_without_yaml_files(tmp_path, monkeypatch, capsys, fails):
    """pip installs only the `openood` package."""
    monkeypatch.chdir(tmp_path)
    for module in (importer, launcher):
        monkeypatch.setattr(module, "find_openood_root", lambda: tmp_path)
    assert not main(["doctor"])
    assert importer.MISSING_CONFIGS_HINT in capsys.readouterr().out
    assert importer.MISSING_CONFIGS_HINT in fails("openood", "scripts/eval_ood_imagenet.py")
    with pytest.raises(UserError, match="ash needs its YAML file"):
        factory.from_name("replica_ash", "imagenet", [])
