"""Files written by commits 0d51ebd (0.1.0) and f0d1083 (0.2.0) open whole and give the same scores.

Each `write.py` under `released/` generated its pins. A failure here is a defect of the package, so
never regenerate them.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from released import toy
from safetensors.numpy import load_file

from openood_replicas import evaluate, load_classifier, load_detector
from openood_replicas.cli import main
from openood_replicas.files import back_up_if_settings_changed
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler
from openood_replicas.reporting.report import Report


def read_json(path):
    return json.loads(path.read_bytes())


DIRECTORIES = {"0d51ebd": toy.RELEASED_DIRECTORY, "f0d1083": toy.RELEASED_DIRECTORY / "f0d1083"}
PINS = {commit: read_json(directory / "pins.json") for commit, directory in DIRECTORIES.items()}
RESUMED_RUNS = {("f0d1083", name): pins for name, pins in PINS["f0d1083"]["runs"].items()}
RESUMED_RUNS["0d51ebd", "unfinished"] = PINS["0d51ebd"]["resumed"]
RESUMED_RUNS["0d51ebd", "finetuning"] = read_json(toy.RELEASED_DIRECTORY / "finetuning/pins.json")
LOGITS = {("f0d1083", name): pins["logits"] for name, pins in PINS["f0d1083"]["runs"].items()}
LOGITS |= {("0d51ebd", name): logits for name, logits in PINS["0d51ebd"]["logits"].items()}
# CPUs round floats differently, so in these recipes 1% of the values may differ by up to this much.
# A rotation that rounds the other way samples the adjacent pixel, which may have any value.
PIXEL_TOLERANCES = {"resized_crop_flip": 1, "tissue": 1, "flip_rotate_augmix": 255}
FP32_TOLERANCE = {"rel": 2e-4, "abs": 2e-5}


@pytest.fixture(scope="module")
def toy_root(tmp_path_factory):
    toy.write_benchmark(root := tmp_path_factory.mktemp("released"))
    return root


def assert_contains(actual, expected):
    """A later version may add keys, but must not drop or change one."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format_version"}:
            assert_contains(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_pinned_scores(report, pinned_scores):
    expected = {name: pytest.approx(s, **FP32_TOLERANCE) for name, s in pinned_scores.items()}
    assert toy.get_scores_by_name(report) == expected


def read_history(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", PINS["0d51ebd"]["replicas"]["names"])
def test_sampler_gives_pinned_pixels(name):
    (recipe, sampling), pins = name.split(), PINS["0d51ebd"]["replicas"]
    sampler = Sampler(load_recipe(recipe), sampling, pins["seed"])
    actual = sampler(toy.create_small_images(), pins["indices"]).numpy()
    with np.load(toy.RELEASED_DIRECTORY / "replicas.npz") as expected:
        assert (actual.shape, actual.dtype) == (expected[name].shape, np.uint8)
        errors = np.abs(actual.astype(int) - expected[name])
    assert errors.max() <= PIXEL_TOLERANCES.get(recipe, 0)
    assert (errors > 0).mean() <= 0.01


@pytest.mark.parametrize("case", PINS["0d51ebd"]["evaluations"])
def test_detectors_give_pinned_scores(case, toy_root):
    pins = PINS["0d51ebd"]["evaluations"][case]
    options = toy.get_options(toy_root) | pins["options"]
    checkpoint = toy.RELEASED_DIRECTORY / "finished/best.ckpt"
    assert_pinned_scores(evaluate(checkpoint=checkpoint, ood=["tin"], **options), pins["scores"])


def test_feature_directory_gives_pinned_scores(tmp_path):
    pins = PINS["f0d1083"]["features"]
    shutil.unpack_archive(DIRECTORIES["f0d1083"] / "features.zip", tmp_path)
    report = evaluate(features=tmp_path, device="cpu", **pins["options"])
    assert_pinned_scores(report, pins["scores"])


@pytest.mark.parametrize(
    ("commit", "name"), [(commit, name) for commit in PINS for name in PINS[commit]["verdicts"]]
)
def test_saved_detector_gives_pinned_verdicts_and_saves_losslessly(commit, name, tmp_path):
    stored_path, resaved_path = (
        DIRECTORIES[commit] / f"{name}.safetensors",
        tmp_path / "new.safetensors",
    )
    expected = {
        query: verdict | {"score": pytest.approx(verdict["score"], **FP32_TOLERANCE)}
        for query, verdict in PINS[commit]["verdicts"][name].items()
    }
    load_detector(stored_path, device="cpu").save(resaved_path)
    queries = toy.create_queries()
    for path in (stored_path, resaved_path):
        verdicts = load_detector(path, device="cpu")([queries[query] for query in expected])
        assert_contains(dict(zip(expected, map(asdict, verdicts), strict=True)), expected)
    resaved_tensors = {tensor.tobytes() for tensor in load_file(resaved_path).values()}
    for key, tensor in load_file(stored_path).items():
        assert tensor.tobytes() in resaved_tensors, key


@pytest.mark.parametrize(("commit", "name"), LOGITS)
def test_checkpoint_opens_with_its_record(commit, name):
    run_directory = DIRECTORIES[commit] / name
    network = load_classifier(run_directory / "best.ckpt")
    assert_contains(network.training_record, read_json(run_directory / "best.ckpt.json"))
    actual = network(toy.create_normalized_inputs()).detach().numpy()
    assert actual == pytest.approx(np.array(LOGITS[commit, name]), **FP32_TOLERANCE)


@pytest.mark.parametrize(("commit", "name"), RESUMED_RUNS)
def test_interrupted_run_resumes_to_pinned_weights(commit, name, toy_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pins = RESUMED_RUNS[commit, name]
    shutil.copytree(toy.RELEASED_DIRECTORY / "finished", "finished")  # where fine-tuning starts
    shutil.copy(toy.RELEASED_DIRECTORY / "dataset.yml", ".")
    run_directory = shutil.copytree(DIRECTORIES[commit] / name, Path(name))
    stored_history = read_history(run_directory)
    stored_head = load_file(run_directory / "last.safetensors")["fc.weight"]

    assert not main([*pins["command"].split(), "--data-root", str(toy_root)])

    *earlier_epochs, last_epoch = read_history(run_directory)
    assert_contains(earlier_epochs, stored_history)  # a restart would not repeat their speeds
    assert last_epoch["loss"] == pytest.approx(pins["loss"], rel=1e-3)
    head = load_classifier(run_directory / "last.ckpt").state_dict()["fc.weight"].numpy()
    assert np.linalg.norm(head - pins["head"]) < 0.02 * np.linalg.norm(stored_head - pins["head"])
    assert load_classifier(run_directory / "best.ckpt").training_record["finished"]


@pytest.mark.parametrize("commit", DIRECTORIES)
def test_results_open_with_their_details(commit):
    path = DIRECTORIES[commit] / "results.json"
    actual, expected = Report.load(path), read_json(path)
    for row in expected["rows"]:
        if "AUROC_gain_matched" in row:  # the matched gain is now `AUROC_gain`
            for suffix in ("", "_interval"):
                row[f"AUROC_over_plain{suffix}"] = row[f"AUROC_gain{suffix}"]
                row[f"AUROC_gain{suffix}"] = row[f"AUROC_gain_matched{suffix}"]
    assert_contains(actual.rows, expected["rows"])
    assert_contains(actual.provenance, expected["provenance"])
    if "resamples" in expected:
        assert_contains(actual.resamples.to_json(), expected["resamples"])
    for key, array in load_file(path.with_suffix(".details.safetensors")).items():
        np.testing.assert_array_equal(actual.details[key], array, strict=True)


@pytest.mark.parametrize("commit", DIRECTORIES)
def test_report_shows_stored_results(commit, tmp_path):
    path = DIRECTORIES[commit] / "results.json"
    if commit == "f0d1083":  # the report replaces only the files that this manifest lists
        shutil.copytree(path.parent / "report", tmp_path, dirs_exist_ok=True)
    assert not main(["report", str(path), "--output", str(tmp_path)])
    assert not list(tmp_path.glob("*.old*"))
    page = (tmp_path / "index.html").read_text("utf-8")
    rows = [row for row in read_json(path)["rows"] if row["dataset"] in ("nearood", "farood")]
    assert len(rows) == 4
    assert all(f"{row['AUROC']:.2f}" in page for row in rows)


def test_report_manifest_protects_edited_file(tmp_path):
    shutil.copytree(DIRECTORIES["f0d1083"] / "report", tmp_path, dirs_exist_ok=True)
    (tmp_path / "table.tex").write_text("edited")
    results_path = DIRECTORIES["f0d1083"] / "results.json"
    assert not main(["report", str(results_path), "--output", str(tmp_path)])
    assert (tmp_path / "table.old1.tex").read_text() == "edited"


@pytest.mark.parametrize("commit", DIRECTORIES)
def test_settings_file_detects_changed_settings(commit, tmp_path):
    [settings_path] = DIRECTORIES[commit].glob("*.settings.json")
    name, settings = settings_path.name.removesuffix(".settings.json"), read_json(settings_path)
    del settings["format_version"]
    stored_table = DIRECTORIES[commit] / f"{name}.csv"
    shutil.copy(settings_path, tmp_path)
    table = Path(shutil.copy(stored_table, tmp_path))
    back_up_if_settings_changed(table, settings)
    assert table.exists() and not list(tmp_path.glob("*.old*"))
    back_up_if_settings_changed(table, settings | {"bank": "augmented"})
    assert (tmp_path / f"{name}.old1.csv").read_bytes() == stored_table.read_bytes()
    assert_contains(read_json(tmp_path / f"{name}.old1.settings.json"), settings)


def test_single_logit_detector_gives_pinned_verdicts():
    path = DIRECTORIES["f0d1083"] / "single_logit.safetensors"
    detector = load_detector(path, "cpu", toy.create_single_logit_network())
    actual = [[v.score, v.p_value] for v in detector(list(toy.create_small_images()))]
    np.testing.assert_allclose(actual, read_json(path.with_suffix(".json")), 2e-4, 2e-5)
