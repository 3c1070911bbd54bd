"""`fdbd` and `nci` against OpenOOD's postprocessors."""

import numpy as np
import pytest
import torch
from support import concatenate_scores

from openood_replicas import UserError, register
from openood_replicas.networks.base import build_network
from openood_replicas.plugin.factory import from_name
from openood_replicas.plugin.importer import find_openood_configs

NAMES = ["fdbd", "nci"]


@pytest.mark.openood
@pytest.mark.parametrize(
    ("name", "class_name"), [("fdbd", "fDBDPostprocessor"), ("nci", "NCIPostprocessor")]
)
def test_detector_matches_openood_in_scores_and_sweep(name, class_name, run):
    if not (find_openood_configs() / f"postprocessors/{name}.yml").exists():
        pytest.skip(f"This release of OpenOOD has no {name}.")
    register()
    postprocessor = from_name(name, "cifar10", [])
    assert type(postprocessor).__name__ == class_name
    [[actual]], [[expected]] = (
        run(postprocessor=method, ood=["tin"], sweep=True).runs for method in (name, postprocessor)
    )
    np.testing.assert_allclose(concatenate_scores(actual), concatenate_scores(expected), 1e-4, 1e-5)
    assert actual.settings["hyperparameters"] == expected.settings["hyperparameters"]
    actual_aurocs, expected_aurocs = ([x["val_AUROC"] for x in r.sweep] for r in (actual, expected))
    assert len(actual_aurocs) > 1 and actual_aurocs == pytest.approx(expected_aurocs)


@pytest.mark.parametrize("name", NAMES)
def test_detector_rejects_cosine_head(name, run):
    with torch.random.fork_rng([]):
        network = build_network("resnet18_32x32_cosine", 10, 8).eval()
    with pytest.raises(UserError, match=f"{name} does not work with a cosine head"):
        run(postprocessor=name, checkpoint=None, network=network, ood=["tin"])
