"""`eval --grid`, the recipe search's message, and the cost of each method."""

import numpy as np
import pytest
from support import concatenate_scores

from openood_replicas import UserError, evaluate
from openood_replicas.api.grid import parse_grid
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.engine import cost
from openood_replicas.reporting.eval_outputs import EvalOutputs, save_eval_outputs
from openood_replicas.reporting.report import Report

OPTIONS = {"postprocessor": "replica_knn", "replicas": 3, "ood": "tin"}


@pytest.fixture(scope="module")
def grid_report(run):
    return run(**OPTIONS, grid=["reduce=median,features", "bank=clean,augmented", "seed=1"])


@pytest.mark.parametrize("index", range(1, 5))
def test_grid_row_equals_separate_run(run, grid_report, index):
    actual = grid_report.runs[0][index]
    expected = run(**OPTIONS, **actual.variant)
    np.testing.assert_allclose(
        concatenate_scores(actual), concatenate_scores(expected.runs[0][-1]), atol=1e-6
    )
    assert actual.settings == expected.runs[0][-1].settings
    for key in ("AUROC", "AUROC_gain", "AUROC_gain_interval"):
        assert grid_report.methods[index].rows["nearood"][key] == expected.rows[-1][key]


def test_grid_report_keeps_names_comparison_and_costs(grid_report, tmp_path):
    grid_report.save_json(tmp_path / "grid.json")
    actual = Report.load(tmp_path / "grid.json")
    assert actual.methods[2].name == "replica_knn_n3-median-augmented-seed1"
    assert actual.methods[2].title == "KNN + 3 replicas (median, augmented bank, seed 1)"
    assert actual.text() == grid_report.text() and "against the first" in actual.text()
    assert actual.costs == grid_report.costs and len(actual.costs) == 5


def test_grid_shares_forward_passes(run, monkeypatch):
    image_counts, forward = [], TorchBackbone.__call__

    def count_images(backbone, inputs):
        image_counts.append(len(inputs))
        return forward(backbone, inputs)

    monkeypatch.setattr(TorchBackbone, "__call__", count_images)
    grid = {"reduce": ["median", "mean"], "augment": ["flip", "crop"]}
    report = run(postprocessor="replica_ebo", replicas=2, ood="tin", grid=grid, cache=False)
    image_count = len(concatenate_scores(report.runs[0][0]))
    assert sum(image_counts) == 4 * image_count  # the clean image, its mirror and two crops
    assert [entry["forward_passes"] for entry in report.costs] == [1, 2, 3, 2, 3]
    assert report.costs[2]["network_ms"] == pytest.approx(3 * report.costs[0]["network_ms"])
    assert report.costs[2]["detector_ms"] == pytest.approx(2 * report.costs[0]["detector_ms"])
    assert "guessed" not in report.text()


def test_timed_proxy_synchronizes_only_for_first_calls(monkeypatch):
    synchronizations = []
    monkeypatch.setattr(cost.torch.cpu, "synchronize", lambda: synchronizations.append(1))
    proxy = cost.TimedProxy(lambda inputs: inputs + 1)
    assert [proxy(cost.torch.zeros(1)).item() for _ in range(30)] == [1] * 30
    assert len(synchronizations) == 16


def test_parse_grid_keeps_commas_of_recipe_settings():
    actual = parse_grid({"augment": "flip,crop@crop.padding=1,3,identity", "seed": "0,2"})
    expected = ["flip", "crop@crop.padding=1", "crop@crop.padding=3", "identity"]
    assert list(actual["augment"]) == expected and actual["seed"] == {0: 0, 2: 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": "reduse=mean"}, "Did you mean 'reduce'"),
        ({"grid": "reduce=mean,max"}, "Unknown reduce: 'max'"),
        ({"grid": "seed=0,-1"}, "--seed must be"),
        ({"grid": "reduce"}, "needs values"),
        ({"grid": "augment=flip,flip"}, "two values named flip"),
        ({"grid": "seed=0,1", "seed": 1}, "not both"),
        ({"grid": "seed=0,1", "postprocessor": "knn"}, "replica_knn"),
        ({"grid": "bank=clean,augmented"}, "ebo fits no training images"),
        ({"grid": "seed=0,1", "features": {}}, "--grid seed needs images"),
    ],
)
def test_grid_rejects_invalid_options(options, message):
    with pytest.raises(UserError, match=message):
        evaluate(**{"postprocessor": "replica_ebo"} | options)


def test_grid_reduces_stored_replicas():
    replicas = np.random.default_rng(0).normal(size=(20, 3, 2))
    arrays = {"logits": replicas[:, 0], "replica_logits": replicas}
    features = {"test": arrays, "far/noise": {key: x / 2 for key, x in arrays.items()}}
    report = evaluate(features=features, postprocessor="replica_mls", grid="reduce=median,mean")
    for result, reduce in zip(report.runs[0][1:], (np.median, np.mean), strict=True):
        assert result.sets["test"].conf == pytest.approx(reduce(replicas.max(2), 1), abs=1e-6)
        assert result.cost.keys() == {"forward_passes", "detector_ms"}


def test_recipe_search_names_candidates_and_winner(run):
    report = run(postprocessor="replica_ebo", replicas=1, ood="tin", augment=["flip", "crop"])
    result = report.runs[0][-1]
    flip, crop = (candidate["val_AUROC"] for candidate in result.sweep)
    expected = f"selected {result.settings['recipe']['name']} "
    expected += f"(validation AUROC: flip {flip:.2f}, crop {crop:.2f})"
    assert expected in " ".join(report.text().split())


def test_grid_rows_have_separate_csv_files_and_score_columns(grid_report, tmp_path):
    outputs = EvalOutputs(root=tmp_path, save_csv=True, scores=tmp_path / "scores.csv")
    save_eval_outputs(grid_report, outputs)
    for method in grid_report.methods:
        _, _, row = (tmp_path / f"ood/{method.name}.csv").read_text("utf-8").splitlines()
        assert row.split(",")[2].startswith(f"{method.rows['nearood']['AUROC']:.2f}")
    header = outputs.scores.read_text("utf-8").partition("\n")[0]
    assert header.count(",replica_knn-") == 4
