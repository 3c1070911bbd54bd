"""`--extra-backbone`, in `eval` and in a saved detector."""

import numpy as np
import pytest
import torch
from support import concatenate_scores

from openood_replicas import UserError, evaluate, load_detector
from openood_replicas.backbones import extra
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.data.sources import open_image_set

ARCH = "timm:test_vit"
pytestmark = pytest.mark.usefixtures("tiny_backbone", "small_input_size")


@pytest.fixture
def small_input_size(monkeypatch):
    monkeypatch.setattr(extra, "_SMALL_SIZE", 48)


def test_evaluate_adds_one_clean_term_to_fusion_only(run, monkeypatch):
    options = {"postprocessor": ["replica_fusion", "ebo"], "replicas": 2, "ood": ["tin"]}
    expected = run(**options)
    actual = run(**options, extra_backbone=ARCH)
    clean_term, replica_term, energy_term = (
        concatenate_scores(first) - concatenate_scores(second)
        for first, second in zip(actual.runs[0], expected.runs[0], strict=True)
    )
    assert clean_term.std() > 0.1 and not energy_term.any()
    np.testing.assert_allclose(replica_term, clean_term, atol=1e-4)
    assert [row["ACC"] for row in actual.rows] == [row["ACC"] for row in expected.rows]
    assert actual.provenance["runs"][0]["extra_backbone"] == ARCH
    assert "extra_backbone" not in expected.provenance["runs"][0]
    assert [x.settings.get("extra_backbone") for x in actual.runs[0]] == [ARCH, ARCH, None]

    monkeypatch.delattr(TorchBackbone, "_run_batches")  # both networks' outputs are cached
    cached = run(**options, extra_backbone=ARCH)
    np.testing.assert_allclose(*(concatenate_scores(x.runs[0][1]) for x in (cached, actual)), 1e-4)


def test_identity_replica_gains_nothing_without_cache(run):
    options = {"augment": "identity", "replicas": 1, "ood": ["tin"], "cache": False}
    options["precision"] = "bf16"
    clean, replicated = run(postprocessor="replica_fusion", extra_backbone=ARCH, **options).runs[0]
    np.testing.assert_array_equal(concatenate_scores(replicated), concatenate_scores(clean))


def test_saved_detector_keeps_extra_backbone(fit_toy_detector, image_paths, tmp_path):
    detector = fit_toy_detector(replicas=2, extra_backbone=ARCH, early_stop=True)
    detector.save(tmp_path / "d.safetensors")
    loaded = load_detector(tmp_path / "d.safetensors")
    assert loaded(image_paths[:9]) == detector(image_paths[:9])
    scorer = loaded.scorer
    [pixels] = scorer.iter_pixels(open_image_set(image_paths[:9]), "scoring")
    scores, _, terms = scorer.score_views(scorer.create_views(pixels))
    assert terms["extra_backbone"].std() > 0
    torch.testing.assert_close(sum(terms.values()), scores)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"postprocessor": "knn"}, "adds a term to fusion"),
        ({"extra_backbone": "resnet50"}, "expects timm:NAME"),
        ({"engine": "openood"}, "takes no --engine"),
        ({"precision": "int8"}, "does not run in --precision int8"),
        ({"features": {}}, "Omit --extra-backbone"),
    ],
)
def test_evaluate_rejects_unusable_extra_backbone(options, expected):
    with pytest.raises(UserError, match=expected):
        evaluate(**{"postprocessor": "fusion", "extra_backbone": ARCH} | options)
