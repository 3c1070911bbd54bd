import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import TensorSet, concatenate_scores, create_blobs

from openood_replicas import UserError
from openood_replicas.detectors.base import DETECTORS, Outputs
from openood_replicas.engine import image_source, precision
from openood_replicas.engine.precision import AurocDifference
from openood_replicas.engine.selection import Method, fit_and_select_methods
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import ReplicaSpec, Sampler

SPEC = ReplicaSpec(Sampler(load_recipe("identity")))
CPU = torch.device("cpu")
SIZES = {"train": 600, "val": 200, "ood_val": 200}


class OutputSet(TensorSet):
    get_inputs = None

    def select_rows(self, rows):
        return OutputSet(*vars(super().select_rows(rows)).values())


def create_outputs(count, seed, noise, is_ood=False):
    """OOD images differ only in a direction that ID ones leave nearly empty."""
    outputs, labels = create_blobs(count, seed)
    generator = torch.Generator().manual_seed(seed + 50)
    direction = 1e-4 * (torch.randn(count, 1, generator=generator) + 5 * is_ood)
    tensors = outputs.logits, torch.cat([outputs.features, direction], 1)
    noisy = (t + noise * torch.randn(t.shape, generator=generator) for t in tensors)
    return Outputs(*noisy), labels


def create_sets(noise, names):
    sets = {"test": None}  # any access fails
    for seed, name in enumerate(names):
        outputs, labels = create_outputs(SIZES[name], seed, noise, name == "ood_val")
        rotated, _ = create_outputs(SIZES[name], seed + 9, noise, True)
        sets[name] = OutputSet(outputs, labels, rotated)
    return sets


def select_precision(detectors, requested, noises, names=tuple(SIZES)):
    sets = {name: create_sets(noise, names) for name, noise in ({"fp32": 0} | noises).items()}
    methods = [Method(detector, [{}], [SPEC]) for detector in detectors]
    return fit_and_select_methods(methods, sets.__getitem__, requested, CPU)[1]


@pytest.fixture(autouse=True)
def use_bf16(monkeypatch):
    monkeypatch.setattr(precision, "get_fastest_precision", lambda device: "bf16")


@pytest.mark.parametrize("names", [("train", "val", "ood_val"), ("train", "val"), ("train",)])
@pytest.mark.parametrize(("bf16_noise", "expected"), [(1e-7, "bf16"), (1e-3, "fp32")])
def test_check_detects_rounding_that_affects_only_the_fit(names, bf16_noise, expected, caplog):
    detectors = [DETECTORS[name]() for name in ("msp", "knn", "mds")]
    noises = {"int8": 2e-3, "bf16": bf16_noise}
    assert select_precision(detectors, "int8", noises, names) == expected
    first, *others = caplog.messages
    prefix = "Falling back to bf16, since int8 moves the validation AUROC of mds by -"
    assert first.startswith(prefix) and "knn" not in first
    assert len(others) == (expected == "fp32")
    assert select_precision(detectors[:2], "int8", noises, names) == "int8"


def test_explicit_float_type_is_not_checked_and_auto_never_selects_int8():
    assert select_precision([DETECTORS["mds"]()], "bf16", {"bf16": 1e-3}) == "bf16"
    assert select_precision([DETECTORS["mds"]()], "auto", {"bf16": 0}) == "bf16"


def test_check_fails_without_id_images(caplog):
    assert select_precision([DETECTORS["msp"]()], "auto", {"bf16": 0}, ["ood_val"]) == "fp32"
    assert "cannot be checked without ID validation or training images" in caplog.text


def test_int8_is_not_calibrated_on_test_images(monkeypatch):
    monkeypatch.setattr(image_source, "check_int8_available", lambda device: None)
    with pytest.raises(UserError, match="calibrated on ID training or validation images"):
        image_source.create_int8_backbone(torch.zeros(1), create_sets(0, ["ood_val"]), None)


def test_check_uses_full_fit_of_method_that_fails_on_subset():
    class FullSetMDS(DETECTORS["mds"]):
        def start(self, image_count):
            assert image_count == 600
            super().start(image_count)

    assert select_precision([FullSetMDS(shrinkage=0.1)], "auto", {"bf16": 1e-3}) == "bf16"
    assert select_precision([FullSetMDS()], "auto", {"bf16": 1e-3}) == "fp32"


def compare_scores(count, separation, noise):
    reference = torch.randn(2, count) + torch.tensor([[separation], [0]])
    id_scores, ood_scores = torch.stack([reference + noise * torch.randn(2, count), reference], 1)
    return AurocDifference.from_scores(id_scores, ood_scores), id_scores, ood_scores


def test_auroc_difference_and_error_match_repeated_samples():
    torch.manual_seed(0)
    differences, id_scores, ood_scores = zip(
        *(compare_scores(100, 1.5, 0.1) for _ in range(200)), strict=True
    )
    scores = torch.cat([id_scores[0], ood_scores[0]], 1)
    low, reference = (100 * roc_auc_score(np.arange(200) < 100, row) for row in scores)
    assert differences[0].points == pytest.approx(low - reference, abs=1e-4)
    assert differences[0].reference_auroc == pytest.approx(reference, abs=1e-4)
    deviation = np.std([difference.points for difference in differences])
    assert np.mean([d.error for d in differences]) == pytest.approx(deviation, rel=0.2)
    assert deviation > precision.TOLERANCE and np.mean([d.is_too_large for d in differences]) < 0.1


@pytest.mark.parametrize(
    ("count", "separation", "noise", "expected"),
    [
        pytest.param(1000, 10, 0.002, True, id="easy set, scores barely move"),
        pytest.param(64, 10, 0.0002, True, id="small set, scores barely move"),
        pytest.param(1000, 1.5, 0.03, True, id="hard set bounds the change"),
        pytest.param(1000, 10, 0.03, False, id="too easy"),
        pytest.param(100, 1.5, 0.1, False, id="too small for the noise"),
        pytest.param(10, 1.5, 0.002, False, id="too small for any bound"),
    ],
)
def test_auroc_difference_is_bounded_only_with_evidence(count, separation, noise, expected):
    torch.manual_seed(0)
    difference, *_ = compare_scores(count, separation, noise)
    assert difference.is_bounded == expected and not difference.is_too_large


@pytest.mark.parametrize(
    ("points", "error", "expected"),
    [(0.25, 0.01, False), (0.43, 0.17, True), (-0.43, 0.22, False), (-2.16, 1.1, True)],
)
def test_sampling_noise_explains_only_small_change(points, error, expected):
    assert AurocDifference(points, error, 90, 0, 1000).is_too_large == expected


@pytest.mark.parametrize(("is_bounded", "expected"), [(True, "bf16"), (False, "fp32")])
def test_fallback_gives_fp32_scores(run, monkeypatch, caplog, is_bounded, expected):
    monkeypatch.setattr(AurocDifference, "is_too_large", False)
    monkeypatch.setattr(AurocDifference, "is_bounded", is_bounded)
    job = {"postprocessor": "replica_knn", "replicas": 2, "ood": ["tin"]}
    reports = run(**job, precision="auto"), run(**job)
    assert reports[0].provenance["runs"][0]["precision"] == expected
    assert np.array_equal(*(concatenate_scores(r.runs[0][-1]) for r in reports)) != is_bounded
    assert ("too easy or too small" in caplog.text) != is_bounded
