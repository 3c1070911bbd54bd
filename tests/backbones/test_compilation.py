"""`--compile`: one graph for every view, with the scores of the uncompiled network."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from support import concatenate_scores

from openood_replicas import UserError, evaluate
from openood_replicas.networks.base import build_network

NETWORKS = {
    "resnet": partial(build_network, "resnet18_32x32", 2, 4),
    "densenet": partial(build_network, "densenet3", 2),
    "vit": partial(timm.create_model, "test_vit", img_size=16, num_classes=2, depth=2),
}
PIXELS = np.random.default_rng(0).integers(256, size=(10, 16, 16, 3), dtype=np.uint8)
JOB = {
    "id_test": list(zip(PIXELS[:6], [0, 1] * 3, strict=True)),
    "far": {"noise": PIXELS[6:]},
    "postprocessor": "replica_ebo",
    "replicas": 2,
    "size": 16,
    "mean": 0.5,
    "std": 0.25,
    "batch_size": 4,
    "precision": "fp32",
    "cache": False,
    "device": "cpu",
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_compile_traces_one_graph_for_all_views(name, monkeypatch):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    network = NETWORKS[name]().eval()
    for recipe in ("crop_flip", "flip"):
        actual = evaluate(network, augment=recipe, compile=True, **JOB).runs[0]
        expected = evaluate(network, augment=recipe, **JOB).runs[0]
        for result, reference in zip(actual, expected, strict=True):
            np.testing.assert_allclose(
                concatenate_scores(result), concatenate_scores(reference), 1e-5
            )
    assert len(graphs) == 1


def test_compile_rejects_int8():
    options = JOB | {
        "precision": "int8",
        "id_val": JOB["id_test"][:2],
        "id_test": JOB["id_test"][2:],
    }
    with pytest.raises(UserError, match="takes no --compile"):
        evaluate(NETWORKS["resnet"]().eval(), compile=True, **options)
