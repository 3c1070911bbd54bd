"""Properties of every registered detector, and of the search backends."""

import copy
from types import SimpleNamespace

import pytest
import torch
from detector_fitting import fit_on_outputs
from sklearn.metrics import roc_auc_score
from support import create_blobs

from openood_replicas import UserError
from openood_replicas.adapters.factory import create_builtin_detector
from openood_replicas.config.postprocessors import expand_search_space, find_section
from openood_replicas.config.yaml_files import list_builtin_configs
from openood_replicas.detectors import fusion, search
from openood_replicas.detectors.base import DETECTORS, Outputs, sample_indices
from openood_replicas.detectors.neighbors import SEARCHES, l2_normalize

parametrize_detectors = pytest.mark.parametrize("name", DETECTORS)


def fit_detector_by_name(name, outputs, labels, **arguments):
    detector = DETECTORS[name](**arguments)
    fit_on_outputs(detector, outputs, labels)
    return detector


def test_detector_has_plain_and_replica_yaml():
    names = {*DETECTORS, *(f"replica_{name}" for name in DETECTORS), "replica"}
    assert set(list_builtin_configs("postprocessors")) == names


@parametrize_detectors
def test_detector_scores_outliers_lower_in_any_batch(name):
    detector, _ = create_builtin_detector(name, find_section(name, []))
    fit_on_outputs(detector, *create_blobs(400))
    test = Outputs.from_batches([create_blobs(40, 1)[0], create_blobs(40, 2, outliers=True)[0]])
    scores = detector.score(test)
    assert roc_auc_score([1] * 40 + [0] * 40, scores) > 0.85
    single_score = detector.score(Outputs.from_tensors([tensor[:1] for tensor in test.tensors]))
    torch.testing.assert_close(single_score, scores[:1])


@parametrize_detectors
def test_detector_scores_are_finite_on_degenerate_features(name):
    outputs, labels = create_blobs(200)
    labels[0] = 9
    for tensor in (outputs.features, *outputs.stages):
        tensor[:, :2], tensor[1] = 0, 0
    assert fit_detector_by_name(name, outputs, labels).score(outputs).isfinite().all()


@pytest.mark.parametrize("name", ["mds", "rmds", "mds_norm", "ssd", "knn"])
def test_detector_ignores_scale_and_repeated_channels(name):
    def scale_and_repeat(outputs):
        return Outputs(outputs.logits, 1e-9 * outputs.features.repeat(1, 2))

    (train, labels), test = create_blobs(300), create_blobs(20, 1, outliers=True)[0]
    actual = fit_detector_by_name(name, scale_and_repeat(train), labels).score(
        scale_and_repeat(test)
    )
    torch.testing.assert_close(
        actual, fit_detector_by_name(name, train, labels).score(test), rtol=1e-4, atol=1e-4
    )


def test_moments_handle_large_mean_and_sorted_labels():
    (train, labels), test = create_blobs(300), create_blobs(20, 1)[0]
    order = labels.argsort()
    offset_outputs = Outputs(train.logits[order], train.features[order].double() + 1e8)
    actual = fit_detector_by_name("mds", offset_outputs, labels[order]).score(
        Outputs(test.logits, test.features.double() + 1e8)
    )
    torch.testing.assert_close(
        actual, fit_detector_by_name("mds", train, labels).score(test), rtol=1e-5, atol=0
    )


def test_sample_indices_covers_sorted_classes():
    rows = sample_indices(50_000, 0.01)
    assert len(set(rows)) == 500 and torch.tensor(rows // 5000).bincount().min() > 30
    assert len(sample_indices(5000, 0.01)) == 500 and len(sample_indices(400, 0.01)) == 400


@pytest.mark.parametrize("backend", ["torch", "faiss"])
@pytest.mark.parametrize(("rows", "k"), [(7, 7), (3001, 5), (70_003, 50), (25_004, 100)])
def test_search_is_exact(backend, rows, k):
    generator = torch.Generator().manual_seed(0)
    bank, queries = (torch.randn(n, 8, generator=generator) for n in (rows, 260))
    bank[-3:] = 3 * queries[0]  # ties, in the last rows
    torch.testing.assert_close(
        SEARCHES[backend](queries, bank, k), (queries @ bank.T).topk(k).values
    )


@pytest.mark.parametrize(("rows", "k"), [(7, 7), (4000, 10), (4000, 3000)])
def test_approximate_search_is_close_with_small_cells(rows, k):
    bank, queries = (
        l2_normalize(create_blobs(rows)[0].features),
        l2_normalize(create_blobs(50, 1)[0].features),
    )
    errors = SEARCHES["faiss_approximate"](queries, bank, k) - SEARCHES["torch"](queries, bank, k)
    assert errors.abs().max() < 0.02


@pytest.mark.parametrize(
    ("shifted_stages", "expected"), [([1], [False, True, False]), ([], [True] * 3)]
)
def test_layer_selection_keeps_rotation_sensitive_blocks_or_all(shifted_stages, expected):
    (train, labels), rotated = create_blobs(300), create_blobs(300)[0]
    for stage in shifted_stages:
        rotated.stages[stage].add_(2)
    detector = DETECTORS["cod"](select_layers=True)
    fit_on_outputs(detector, train, labels, rotated)
    assert detector.get_fit_metadata() == {"kept_blocks": expected}
    all_block_scores = fit_detector_by_name("cod", train, labels).score(train)
    assert torch.allclose(detector.score(train), all_block_scores, rtol=0, atol=1e-9) == all(
        expected
    )


def test_layer_selection_drops_overfitted_block():
    (train, labels), rotated = create_blobs(300), create_blobs(300)[0]
    train.stages[0], rotated.stages[0] = torch.randn(2, 300, 100)
    rotated.stages[1].add_(2)
    detector = DETECTORS["cod"](select_layers=True)
    fit_on_outputs(detector, train, labels, rotated)
    assert detector.get_fit_metadata()["kept_blocks"][:2] == [False, True]


def test_expand_search_space_has_openood_order():
    grid = expand_search_space({"a": [1, 2], "b": [3, 4]})
    assert [list(hyperparameter_values.values()) for hyperparameter_values in grid] == [
        [1, 3],
        [2, 3],
        [1, 4],
        [2, 4],
    ]


def test_create_builtin_detector_suggests_hyperparameter():
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        create_builtin_detector("ebo", {"postprocessor_args": {"temprature": 2}})


def test_rmds_rejects_one_class():
    outputs, labels = create_blobs(50)
    with pytest.raises(UserError, match="at least 2 classes, got 1"):
        fit_detector_by_name("rmds", outputs, torch.full_like(labels, 3))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*((name, {}) for name in DETECTORS), ("cod", {"select_layers": True})],
)
def test_partial_fit_reads_no_device_values(name, arguments):
    """Meta tensors have no values, so any operation that would synchronize a GPU raises."""
    outputs, labels = create_blobs(60)
    outputs = Outputs.from_tensors([tensor.to("meta") for tensor in outputs.tensors])
    detector = DETECTORS[name](**arguments)
    detector.start(60)
    with pytest.raises(RuntimeError):
        outputs.features[outputs.features[:, 0] > 0]
    detector.partial_fit(outputs[:2], labels[:2])  # the next batch adds classes
    detector.partial_fit(outputs[2:], labels[2:])


def test_fusion_reports_missing_early_blocks(caplog):
    outputs, labels = create_blobs(100)
    assert fit_detector_by_name("fusion", outputs, labels).get_fit_metadata() == {}
    assert not caplog.text
    detector = fit_detector_by_name("fusion", Outputs(outputs.logits, outputs.features), labels)
    assert caplog.text.count("fusion has only the last block") == 1
    assert detector.get_fit_metadata() == {"early_blocks": 0}


def test_fusion_scores_without_rebuilding_or_sharing_components(monkeypatch):
    outputs, labels = create_blobs(100)
    detector = fit_detector_by_name("fusion", outputs, labels)
    expected = detector.score(outputs)
    fit_on_outputs(copy.copy(detector), *create_blobs(100, 1, outliers=True))
    monkeypatch.delattr(fusion, "_create_components")
    assert torch.equal(detector.score(outputs), expected)


@pytest.mark.parametrize(("k", "expected_call_count"), [(2048, 1), (2049, 0)])
def test_faiss_gpu_search_builds_no_index_and_accepts_any_k(k, expected_call_count, monkeypatch):
    bank, queries, searched_banks = torch.randn(2100, 4), torch.randn(3, 4), []

    def search_on_gpu(resources, queries, bank, k, metric, device):
        searched_banks.append(bank)
        return (queries @ bank.T).topk(k)

    mock_faiss = SimpleNamespace(knn_gpu=search_on_gpu, METRIC_INNER_PRODUCT=0)
    monkeypatch.setattr(search, "import_faiss", lambda: mock_faiss)
    monkeypatch.setattr(search, "_uses_faiss_gpu", lambda bank: True)
    monkeypatch.setattr(search, "_get_gpu_resources", lambda: None)
    actual = search.search_with_faiss(queries, bank, k)
    torch.testing.assert_close(actual, (queries @ bank.T).topk(k).values)
    assert [searched is bank for searched in searched_banks] == [True] * expected_call_count
