"""Fixtures: a small CIFAR-10 benchmark, a network trained on it, and command runners."""

import os
import runpy
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from support import train_toy_network, write_toy_cifar

from openood_replicas import evaluate, load_classifier
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.cli import main
from openood_replicas.plugin.importer import find_openood_root

OFFLINE = Path(__file__).parent / "offline"


def pytest_configure():
    runpy.run_path(str(OFFLINE / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(OFFLINE), os.getenv("PYTHONPATH")])
    )
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("openood") and not find_openood_root():
        pytest.skip("needs OpenOOD: set OPENOOD_ROOT to a checkout")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["OPENOOD_REPLICAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_toy_cifar(root)
    return root


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, data_root):
    return train_toy_network(data_root, tmp_path_factory.mktemp("run"))


@pytest.fixture
def net(checkpoint):
    return load_classifier(checkpoint)


@pytest.fixture(scope="session")
def run(data_root, checkpoint):
    """`evaluate` on the toy benchmark, in fp32 and without a sweep unless a test says otherwise."""
    options = {"data_root": data_root, "checkpoint": checkpoint, "precision": "fp32"}
    return partial(evaluate, **options, sweep=False, device="cpu")


@pytest.fixture
def fails(capsys):
    """A function that runs a command, expects status 1, and returns its short error message."""

    def run_command(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        message = capsys.readouterr().err.partition("error: ")[2]
        assert 1 <= len(message.splitlines()) <= 2
        return message

    return run_command


@pytest.fixture
def server(tmp_path):
    """A directory, and the loopback URL that serves it."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield directory, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that reaches the network."""
    sizes, original = [], TorchBackbone.__call__
    monkeypatch.setattr(
        TorchBackbone, "__call__", lambda self, x: sizes.append(len(x)) or original(self, x)
    )
    return sizes
