"""OpenOOD's zero-shot network, and postprocessor files that are copied out of a fork."""

import numpy as np
import pytest
import torch
from torch import nn

from openood_replicas import register

pytestmark = pytest.mark.openood

COPIED_FILE = """
from .base_postprocessor import BasePostprocessor

class Scaled(BasePostprocessor):
    def postprocess(self, net, data):
        scores, classes = net(data).max(1)
        return classes, scores * self.config.postprocessor.postprocessor_args.factor
"""


class ZeroShotNetwork(nn.Module):
    """As in OpenOOD's CLIPZeroshot, the weights are a plain attribute and the norm is in place."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10))
        self.zeroshot_weights = nn.functional.normalize(torch.randn(10, 10), dim=0).cuda()

    def forward(self, x):
        features = self.model(x)
        features /= features.norm(dim=-1, keepdim=True)
        return features @ self.zeroshot_weights


def test_replica_mcm_matches_openood_in_evaluator(data_root, tmp_path):
    register()
    from openood.evaluation_api import Evaluator
    from openood.postprocessors import MCMPostprocessor
    from openood.utils.config import Config

    (tmp_path / "postprocessors").mkdir()
    (tmp_path / "postprocessors/replica.yml").write_text(
        "postprocessor: {replica_args: {replicas: 2, precision: fp32, augment: identity}}"
    )
    network, directories = ZeroShotNetwork().cuda(), (str(data_root), str(tmp_path))
    evaluator = Evaluator(
        network, "cifar10", *directories, postprocessor_name="replica_mcm", num_workers=0
    )
    evaluator.eval_ood()
    reference = MCMPostprocessor(Config(postprocessor={"postprocessor_args": {"tau": 1}}))
    expected = reference.inference(network, evaluator.dataloader_dict["id"]["test"])[1]
    np.testing.assert_allclose(evaluator.scores["id"]["test"][1], expected, atol=1e-6)


def test_copied_postprocessor_imports_and_reads_its_yaml(run, tmp_path, monkeypatch):
    (tmp_path / "scaled_postprocessor.py").write_text(COPIED_FILE)
    (tmp_path / "postprocessors").mkdir()
    (tmp_path / "postprocessors/scaled.yml").write_text(
        "postprocessor: {name: scaled, postprocessor_args: {factor: 3}}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    report = run(postprocessor=["scaled_postprocessor:Scaled", "mls"], config_root=tmp_path)
    actual, mls = (result.sets["test"].conf for result in report.runs[0])
    np.testing.assert_allclose(actual, 3 * mls, atol=1e-4)
