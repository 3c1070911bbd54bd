import logging
import os
from importlib.metadata import PackageNotFoundError
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support import concatenate_scores, create_toy_loaders, run_python
from torch import nn

from openood_replicas import ReplicaMedian, UserError, evaluate
from openood_replicas.backbones import int8
from openood_replicas.backbones.int8 import Int8Network, check_int8_available
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.engine import precision
from openood_replicas.engine.cache import Cache

needs_extra = pytest.mark.skipif(not find_spec("nncf"), reason="needs the openvino extra")
CPU = torch.device("cpu")
INPUTS = torch.randn(19, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def create_network(*extra_layers):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pool, nn.Linear(16, 10), *extra_layers).eval()


def create_reference(network=None):
    return TorchBackbone(network or create_network(), CPU, "fp32", ("1",), code="small")


@pytest.fixture
def conversions(monkeypatch):
    calls, quantize_network = [], int8.quantize_network
    monkeypatch.setattr(
        int8, "quantize_network", lambda *a: calls.append(1) or quantize_network(*a)
    )
    return calls


@needs_extra
def test_int8_outputs_match_fp32_in_any_batch():
    backbone = Int8Network.from_calibration_inputs(create_reference(), INPUTS)
    actual = backbone(INPUTS)
    for actual_tensor, expected_tensor in zip(
        actual.tensors, create_reference()(INPUTS).tensors, strict=True
    ):
        assert 0 < (actual_tensor - expected_tensor).norm() < 0.06 * expected_tensor.norm()
    assert actual.logits.equal(create_network()[-1](actual.features))
    reloaded = Int8Network(create_reference(), backbone.converted)
    assert reloaded(INPUTS[11:12]).features.equal(actual.features[11:12])
    with pytest.raises(UserError, match="NaN"):
        backbone(INPUTS * torch.nan)
    with pytest.raises(UserError, match="differ in size"):
        backbone(torch.zeros(1, 3, 9, 9))


@needs_extra
def test_int8_cache_key_covers_weights_and_calibration(tmp_path, conversions):
    store, other = Cache(tmp_path).get, create_network()
    other[0].bias.data += 1
    cases = [(None, INPUTS), (None, INPUTS), (None, 2 * INPUTS), (other, INPUTS)]
    keys = [
        Int8Network.from_calibration_inputs(create_reference(net), inputs, store).key
        for net, inputs in cases
    ]
    assert (
        keys[0] == keys[1] and len(conversions) == 3 and len({*keys, create_reference().key}) == 4
    )


@needs_extra
def test_int8_scores_match_between_runner_and_plugin(data_root, monkeypatch):
    monkeypatch.setattr(precision, "TOLERANCE", 100)
    network, options = create_network(), {"replicas": 2, "precision": "int8"}
    job = {"postprocessor": ["replica_msp", "knn"], "ood": ["tin"], "data_root": data_root}
    job |= options | {"sweep": False, "device": "cpu"}
    report = evaluate(network, **job)
    assert report.provenance["runs"][0]["precision"] == "int8"
    loaders, postprocessor = create_toy_loaders(data_root), ReplicaMedian("msp", **options)
    postprocessor.setup(network, loaders["id"], loaders["ood"])
    actual = postprocessor.inference(network, loaders["id"]["test"])[1]
    np.testing.assert_allclose(
        actual, concatenate_scores(report.runs[0][1])[: len(actual)], rtol=1e-6
    )
    fp32_report = evaluate(network, **job | {"precision": "fp32"})
    assert not np.allclose(
        actual, concatenate_scores(fp32_report.runs[0][1])[: len(actual)], rtol=1e-6
    )


class Unconvertible(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


@needs_extra
@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (create_network().insert(2, Unconvertible()), "bessel_j0"),
        (create_network(nn.Tanh()), "its logits are not"),
    ],
)
def test_int8_reports_unconvertible_network(network, cause, caplog):
    with pytest.raises(UserError, match=f"^The network cannot run in int8: .*{cause}.*\n.*$"):
        Int8Network.from_calibration_inputs(create_reference(network), INPUTS)
    logging.getLogger("openood_replicas").warning("logging works")
    assert [r.message for r in caplog.records if r.levelno > logging.DEBUG] == ["logging works"]


def test_int8_reports_gpu_and_missing_extra(monkeypatch, data_root):
    def raise_missing_package(name):
        raise PackageNotFoundError(name)

    with pytest.raises(UserError, match="--device cpu"):
        check_int8_available(torch.device("cuda"))
    monkeypatch.setattr(int8, "version", raise_missing_package)
    with pytest.raises(UserError, match="pip install"):
        evaluate(create_network(), data_root=data_root, precision="int8", device="cpu")


# A subprocess, because NNCF disables its telemetry if pytest is imported.
SCRIPT = """
import gc, signal, sys
def block_sockets(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.__new__"):
        print(event, flush=True)
        raise OSError(event)
import torch
from torch import nn
from openood_replicas.backbones.int8 import Int8Network, TorchBackbone
sys.addaudithook(block_sockets)
network = nn.Sequential(nn.Conv2d(3, 4, 4), nn.Flatten(), nn.Linear(4, 2))
inputs = torch.rand(8, 3, 4, 4)
reference = TorchBackbone(network, inputs.device, "fp32")
backbones = []
for _ in range(2):
    backbones.append(Int8Network.from_calibration_inputs(reference, inputs))
    backbones[-1](inputs)
while backbones:
    del backbones[0]
    gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
print([name for name, module in sys.modules.items() if module and "openvino_telemetry" in name])
"""


@needs_extra
@pytest.mark.slow
def test_int8_survives_signals_and_sends_no_telemetry(tmp_path):
    # Variables such as CI also disable telemetry, and would hide a failure.
    environment = {
        key: os.environ[key] for key in ("PATH", "PYTHONPATH", "SYSTEMROOT") if key in os.environ
    }
    home_variables = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(tmp_path))
    assert run_python("-c", SCRIPT, env=environment | home_variables).stdout == "handled\n[]\n"
    assert not list(tmp_path.iterdir())
