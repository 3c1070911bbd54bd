"""`doctor --gpu` on a simulated GPU: only the check of a broken front end fails."""

import numpy as np
import pytest
import torch
from pretend_cuda import pretend_cuda

from openood_replicas.api import device_check
from openood_replicas.cli import doctor, main
from openood_replicas.data.preprocessing import Normalization

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@pytest.mark.slow
def test_doctor_gpu_fails_only_broken_front_end(monkeypatch, capsys):
    denormalize = Normalization.denormalize  # which only postprocessors call
    monkeypatch.setattr(Normalization, "denormalize", lambda self, x: denormalize(self, x) // 2)
    monkeypatch.setattr(device_check, "DETECTORS", ["ebo", "mds_norm"])
    monkeypatch.setattr(device_check, "_EPOCH_COUNT", 1)
    monkeypatch.setattr(device_check, "find_openood_root", lambda: None)
    monkeypatch.setattr(device_check, "_CHECKOUT", device_check._CHECKOUT / "missing")
    monkeypatch.setattr(doctor, "_print_openood_status", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Simulated GPU")
    with pretend_cuda():
        assert main(["doctor", "--gpu"]) == 1
    text = capsys.readouterr().out
    lines = [line for line in text.splitlines() if " train: " not in line]  # one epoch may underfit
    assert sum(line.startswith("ok ") for line in lines) == 5, text
    assert "FAILED ReplicaMedian: " in text and "Traceback" not in text, text
    assert lines[-1].startswith("FAILED: ")


def test_find_largest_gap_treats_nan_as_infinite():
    expected = {"a": np.array([0.0, 2]), "b": np.array([0.0, 2])}
    assert device_check.find_largest_gap({"a": np.array([0.5, 2])}, expected) == (0.5, "a")
    gap, name = device_check.find_largest_gap(expected | {"a": np.array([np.nan, 2])}, expected)
    assert gap > 1e9 and name == "a"


def test_doctor_gpu_fails_without_gpu(fails, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert "--device cpu" in fails("doctor", "--gpu")
