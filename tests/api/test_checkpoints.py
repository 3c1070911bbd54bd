"""The leaderboard's networks, downloaded from a server on the loopback interface."""

import json
import shutil
import zipfile
from io import BytesIO

import pytest
import torch

from openood_replicas import UserError
from openood_replicas.api.checkpoints import add_released_network
from openood_replicas.api.evaluation import create_job
from openood_replicas.cli import main
from openood_replicas.cli.evaluate import _format_demo_notice
from openood_replicas.config.resolver import create_argument_layer, resolve_config
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, read_yaml
from openood_replicas.data import download
from openood_replicas.reporting import leaderboard, page

DRIVE_IDS = read_yaml(CONFIG_DIRECTORY / "archives.yml")
RUN_NAMES = {
    "cifar10": "cifar10_resnet18_32x32_base_e100_lr0.1_default",
    "cifar100": "cifar100_resnet18_32x32_base_e100_lr0.1_default",
    "imagenet200": "imagenet200_resnet18_224x224_base_e90_lr0.1_default",
}


def create_config(**options):
    return resolve_config(create_argument_layer(**options))


@pytest.fixture
def serve_checkpoints(server, net, monkeypatch):
    """Return a function that serves a benchmark's archive of checkpoints, and returns its path."""
    directory, url = server
    monkeypatch.setattr(download, "DRIVE_URL", url + "/{}.zip")

    def write_archive(benchmark, seed_count=3):
        name = RUN_NAMES[benchmark]
        path = directory / f"{DRIVE_IDS[f'checkpoints/{name}']}.zip"
        with zipfile.ZipFile(path, "w") as archive:
            for seed in range(seed_count):
                weights = net.state_dict()
                weights["fc.bias"] = weights["fc.bias"] + seed
                torch.save(weights, content := BytesIO())
                archive.writestr(f"{name}/s{seed}/best.ckpt", content.getvalue())
        return path

    return write_archive


@pytest.mark.parametrize("benchmark", RUN_NAMES)
def test_released_network_is_downloaded_once(serve_checkpoints, benchmark, tmp_path):
    archive_path = serve_checkpoints(benchmark)
    expected = tmp_path / "checkpoints" / RUN_NAMES[benchmark]
    for options in ({"download": True}, {"download": True}, {}):
        config = create_config(id_data=benchmark, data_root=tmp_path, **options)
        assert add_released_network(config).root == expected
        archive_path.unlink(missing_ok=True)


def test_released_network_requires_download_flag(serve_checkpoints, fails, tmp_path):
    serve_checkpoints("cifar10")
    actual = fails("eval", "--id-data", "cifar10", "--data-root", tmp_path / "data")
    assert "--download for OpenOOD's released cifar10 checkpoints" in actual
    assert not (tmp_path / "data").exists()


def test_released_network_requires_every_seed(serve_checkpoints, tmp_path):
    serve_checkpoints("cifar10", seed_count=2)
    config = create_config(id_data="cifar10", data_root=tmp_path, download=True)
    with pytest.raises(UserError, match=r"did not provide .*s2.best\.ckpt"):
        add_released_network(config)
    serve_checkpoints("cifar10")
    assert (add_released_network(config).root / "s2/best.ckpt").is_file()


@pytest.mark.parametrize("arch", [None, "resnet50", "swin-t"])
def test_released_network_of_imagenet_is_torchvision(arch):
    actual = add_released_network(create_config(id_data="imagenet", arch=arch, download=True))
    assert (actual.tvs_pretrained, actual.arch, actual.root) == (True, arch, None)
    with pytest.raises(UserError, match="--download for torchvision's"):
        add_released_network(create_config(id_data="imagenet", arch=arch))


@pytest.mark.parametrize(
    "options",
    [
        {"checkpoint": "best.ckpt"},
        {"root": "run"},
        {"arch": "timm:resnet18"},
        {"features": "features"},
        {"id_data": "pathmnist"},
        {"id_data": {"test": "images"}},
        {"id_data": None},
    ],
)
def test_released_network_does_not_replace_other_source(options):
    expected = create_config(**{"id_data": "cifar10"} | options)
    assert add_released_network(expected) is expected


def test_demo_notice_names_unused_data(tmp_path):
    (tmp_path / "benchmark_imglist/cifar100").mkdir(parents=True)
    actual = _format_demo_notice(create_config(data_root=tmp_path))
    assert f"The cifar100 data in {tmp_path} was not used" in actual
    assert "--id-data cifar100 --download" in actual
    assert "not used" not in _format_demo_notice(create_config(data_root=tmp_path, id_data="demo"))


@pytest.mark.slow
def test_reproduce_leaderboard_writes_report_and_submission(
    serve_checkpoints, data_root, tmp_path, monkeypatch, capsys
):
    serve_checkpoints("cifar10")
    shutil.copytree(data_root, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "iter_figures", lambda report: [])  # slow, and tested with `report`
    monkeypatch.setattr(leaderboard, "list_ranking_violations", lambda provenance: [])  # toy sizes
    flags = "--eval-flags=--replicas 2 --precision fp32 --no-sweep --save-csv"
    assert not main(["reproduce", "leaderboard", "--download", flags])
    assert "90.64 / 92.96" in capsys.readouterr().out  # the published KNN row
    directory = tmp_path / "results/leaderboard"
    runs = json.loads((directory / "data-cifar10.json").read_bytes())["provenance"]["runs"]
    assert len(runs) == 3 and (directory / "index.html").is_file()
    assert (tmp_path / "data/checkpoints" / RUN_NAMES["cifar10"] / "ood/knn.csv").is_file()
    lines = (directory / "submission/results/cifar10.csv").read_text().splitlines()
    expected = [f"{name} + ReplicaMedian" for name in ("MSP", "MLS", "EBO", "MDS", "RMDS", "KNN")]
    assert [line.split(",")[1] for line in lines[1:]] == expected


def test_create_job_uses_released_checkpoints(serve_checkpoints, tmp_path):
    serve_checkpoints("cifar10")
    job = create_job(create_config(id_data="cifar10", data_root=tmp_path, download=True))
    assert [path.parent.name for path in job.checkpoints] == ["s0", "s1", "s2"]
