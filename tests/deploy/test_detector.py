"""Fitting and calling a detector for a trained classifier."""

import csv
import io
import json
from dataclasses import asdict, replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from openood_replicas import UserError, load_detector
from openood_replicas.cli import main
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.deploy.calibration import compute_scales


def get_scores(verdicts):
    return [verdict.score for verdict in verdicts]


def create_data_config(data_root, directory, **extra_lines):
    """Return the toy benchmark's `train` and `val`, with `extra_lines` appended to their lists."""
    config = {"num_classes": 10}
    for split in ("train", "val"):
        text = (data_root / f"benchmark_imglist/cifar10/{split}_cifar10.txt").read_text()
        (directory / f"{split}.txt").write_text(text + "".join(extra_lines.get(split, [])))
        config[split] = {"list": directory / f"{split}.txt", "images": data_root / "images_classic"}
    return config


@pytest.mark.parametrize("name", ["knn", "replica_knn"])
def test_detector_matches_runner(name, fit_toy_detector, run, image_paths):
    expected = run(postprocessor=name, ood=["tin"]).runs[0][-1].sets["test"]
    verdicts = fit_toy_detector(name)(image_paths)
    np.testing.assert_allclose(get_scores(verdicts), expected.conf, atol=1e-5)
    assert [verdict.label for verdict in verdicts] == expected.pred.tolist()


def test_detector_accepts_every_image_type(toy_detector_path, image_paths):
    detector, array = load_detector(toy_detector_path), np.array(Image.open(image_paths[0]))
    tensor, expected = torch.tensor(array).permute(2, 0, 1), detector(image_paths[0])
    for image in (Image.open(image_paths[0]), array, array / 255, tensor, tensor / 255):
        assert detector(image) == expected
    content = Path(image_paths[0]).read_bytes()
    for image in (content, bytearray(content), io.BytesIO(content), tensor.numpy()):
        assert detector(image) == expected
    with pytest.raises(UserError, match="its 3 bytes are in no known format"):
        detector(b"abc")
    assert detector((tensor / 255).bfloat16()).label == expected.label
    with pytest.raises(UserError, match="not normalized"):
        detector(tensor / 100 - 1)


def test_detector_accepts_every_set_type(toy_detector_path, image_paths, tmp_path):
    detector, path = load_detector(toy_detector_path), image_paths[0]
    array = np.array(Image.open(path))
    tensors = torch.tensor(np.stack([array] * 2)).permute(0, 3, 1, 2)
    (csv_path := tmp_path / "set.csv").write_text(f"image\n{path}\n{path}\n")
    for name in ("a.png", "b.png"):
        Image.fromarray(array).save(tmp_path / name)
    expected = pytest.approx([detector(path).score] * 2, abs=1e-3)
    dataset = torch.utils.data.TensorDataset(tensors, torch.zeros(2, dtype=torch.int64))
    iterator, arrays = iter([Path(path)] * 2), np.stack([array] * 2)
    for images in ([path, array], iterator, arrays, tensors / 255, dataset, csv_path, tmp_path):
        assert get_scores(detector(images)) == expected
    for images in ([Path(path).read_bytes()] * 2, tensors.numpy(), tensors.numpy() / 255):
        assert get_scores(detector(images)) == expected
    assert detector([]) == []


def test_detector_reads_16_bit_bytes_as_their_file(toy_detector_path, image_paths):
    detector = load_detector(toy_detector_path, pixel_range=4080)
    values = np.array(Image.open(image_paths[0]), np.uint16) * 16
    assert detector(bytes(imagecodecs.png_encode(values))) == detector(image_paths[0])


def test_verdict_has_logits_contributions_and_neighbors(toy_detector_path, data_root):
    detector = load_detector(toy_detector_path)
    verdict = detector(data_root / "images_classic/cifar10/train/7.png")
    assert detector.classes[np.argmax(verdict.logits)] == verdict.label
    assert len(verdict.contributions) == 5
    assert sum(verdict.contributions.values()) == pytest.approx(verdict.score)
    assert len(verdict.neighbors) == 3 and verdict.neighbors[0] == "7.png"
    assert json.loads(json.dumps(asdict(verdict)))["logits"] == list(verdict.logits)


def test_detector_rescores_only_image_at_threshold(toy_detector_path, image_paths, monkeypatch):
    detector, batch_sizes = load_detector(toy_detector_path), []
    expected = [detector(path) for path in image_paths[:19]]
    scores = torch.tensor(get_scores(expected), dtype=torch.float64).sort().values
    # Each score is one tolerance below a calibration score, where rounding decides its rank.
    detector.calibration_scores["fp32"] = scores + 2e-5 * compute_scales(scores, scores)
    score_views = detector.scorer.score_views

    def record_batch_size(views):
        batch_sizes.append(len(views.pixels))
        return score_views(views)

    monkeypatch.setattr(detector.scorer, "score_views", record_batch_size)
    actual = detector(image_paths[:19])
    index = get_scores(expected).index(scores[1])
    assert batch_sizes == [19, 1] and actual[index].score == expected[index].score
    assert actual[index].contributions == expected[index].contributions


def test_score_writes_detail_columns_and_json_summary(toy_detector_path, image_paths, tmp_path):
    csv_path, json_path, paths = tmp_path / "v.csv", tmp_path / "s.json", image_paths[:12]
    arguments = [toy_detector_path, "absent.png", *paths, "-o", csv_path, "--json", json_path]
    assert main(["score", *map(str, arguments)]) == 1
    unreadable, *rows = csv.DictReader(csv_path.read_text().splitlines())
    assert ",".join(unreadable).startswith("image,class,score,p_value,verdict,replicas,error,")
    assert unreadable["logit_9"] == ""
    verdicts = load_detector(toy_detector_path)(paths)
    for row, verdict in zip(rows, verdicts, strict=True):
        actual = float(row["logit_9"]), float(row["contribution_ebo"])
        expected = verdict.logits[9], verdict.contributions["ebo"]
        assert actual == pytest.approx(expected, abs=1e-4)
        assert row["neighbor_1"] == verdict.neighbors[0]
    summary = json.loads(json_path.read_text())
    expected = {"format_version": 1, "scored_count": 12, "unreadable_count": 1, "is_shifted": False}
    expected["flagged_count"] = sum(verdict.is_ood for verdict in verdicts)
    assert {key: summary[key] for key in expected} == expected
    assert summary["expected_range"][0] < 0.1 < summary["expected_range"][1]
    assert sum(entry["count"] for entry in summary["classes"]) == 12
    assert main(["score", str(toy_detector_path), "absent.png", "--json", str(json_path)]) == 1
    assert json.loads(json_path.read_text())["flagged_fraction"] is None


def test_score_reports_unreadable_files_and_continues(
    toy_detector_path, image_paths, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("=broken.png").write_text("not an image")
    images = [image_paths[0], "=broken.png", "absent.png", image_paths[1]]
    assert main(["score", str(toy_detector_path), *images]) == 1
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["verdict"] for row in rows[1:3]] == ["unreadable"] * 2
    assert rows[1]["image"] == "'=broken.png"
    expected = get_scores(load_detector(toy_detector_path)(image_paths[:2]))
    assert [float(row["score"]) for row in rows[::3]] == pytest.approx(expected, abs=1e-4)


def test_commands_flag_outliers(checkpoint, data_root, tmp_path):
    path, images = tmp_path / "d.safetensors", data_root / "images_classic/svhn"
    arguments = ["--checkpoint", checkpoint, "--data-root", data_root, "-o", path]
    assert not main(["fit", "--false-alarm-rate", "0.25", *map(str, arguments)])
    assert not main(["score", str(path), str(images), "-o", str(tmp_path / "out.csv")])
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["replicas"] for row in rows] == ["8"] * 8
    assert all((row["verdict"] == "OOD") == (float(row["p_value"]) <= 0.25) for row in rows)
    assert sum(row["verdict"] == "OOD" for row in rows) > 4


def test_fit_rejects_too_few_calibration_images(fit_toy_detector):
    with pytest.raises(UserError, match="at least 99 calibration images, and there are 20"):
        fit_toy_detector(false_alarm_rate=0.01)


def test_fit_calibrates_on_unused_half_of_validation_set(fit_toy_detector, data_root, used_paths):
    detector = fit_toy_detector()
    validation_paths = load_benchmark("cifar10", data_root, only=["val"]).val.source
    unused_paths = [path for path in validation_paths if path not in used_paths]
    assert len(unused_paths) == 20
    actual = sorted(get_scores(detector(unused_paths)))
    np.testing.assert_allclose(actual, detector.calibration, atol=1e-3)
    with pytest.raises(UserError, match="40 calibration images are also in"):
        fit_toy_detector(id_data="cifar10", calibration=data_root / "images_classic/cifar10/val")


def test_fit_needs_only_calibration_images_for_logit_detector(
    fit_toy_detector, net, image_paths, tmp_path
):
    net.training_record.pop("id_data", None)
    options = {"network": net, "checkpoint": None, "calibration": image_paths[:30]}
    detector = fit_toy_detector("ebo", **options, data_root=tmp_path)
    detector.save(tmp_path / "d")
    expected = sorted(get_scores(load_detector(tmp_path / "d")(image_paths[:30])))
    assert detector.calibration.tolist() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="--id-train"):  # although `data_root` holds CIFAR-10
        fit_toy_detector("knn", **options)


def test_fit_reports_ood_validation_images_and_crop(fit_toy_detector, data_root, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 8, 16, 3), np.uint8)
    ood_directory = data_root / "images_classic/svhn"
    config = create_data_config(data_root, tmp_path) | {"ood_val": ood_directory}
    detector = fit_toy_detector("ebo", id_data=config, calibration=pixels)
    expected = np.mean([verdict.is_ood for verdict in detector(ood_directory)])
    assert f"flags {expected:.1%} of 8 OOD validation images" in detector.report[-2]
    assert "crops 50% of the area" in detector.report[-1]


@pytest.mark.parametrize("reduce", ["mean", "median", "features"])
def test_early_stopping_returns_score_of_drawn_replicas(fit_toy_detector, image_paths, reduce):
    detector = fit_toy_detector("replica_ebo", replicas=6, reduce=reduce, early_stop=True)
    verdicts, candidate = detector(image_paths), detector.scorer.candidate
    assert len({verdict.replicas for verdict in verdicts}) > 1
    detector.scorer.stopping_rule = None
    for path, verdict in zip(image_paths[:12], verdicts, strict=False):
        replicas = replace(candidate.spec, count=verdict.replicas)
        detector.scorer.candidate = replace(candidate, spec=replicas)
        assert detector(path).score == pytest.approx(verdict.score, abs=1e-4)


def test_fit_drops_training_copies_in_other_format(fit_toy_detector, data_root, tmp_path):
    for index in range(60):
        image = Image.open(data_root / f"images_classic/cifar10/train/{index}.png")
        image.save(tmp_path / f"{index}.bmp")
    lines = [f"{tmp_path}/{index}.bmp 0\n" for index in range(60)]
    expected = fit_toy_detector(id_data=create_data_config(data_root, tmp_path))
    actual = fit_toy_detector(id_data=create_data_config(data_root, tmp_path, val=lines))
    assert torch.equal(actual.calibration, expected.calibration)


def test_fit_keeps_frequent_blank_image(fit_toy_detector, data_root, tmp_path, image_paths):
    Image.new("RGB", (8, 8), "white").save(blank_path := tmp_path / "blank.png")
    line = f"{blank_path} 0\n"
    config = create_data_config(data_root, tmp_path, train=[line] * 9, val=[line] * 20)
    detector = fit_toy_detector("mds", id_data=config)
    assert len(detector.calibration) == 30
    images = [blank_path, *image_paths[:8], blank_path]
    expected = [detector(image).p_value for image in images]
    assert [verdict.p_value for verdict in detector(images)] == expected and expected[0] > 0.2


def test_fit_rejects_chance_accuracy_unless_allowed(fit_toy_detector, net):
    net.fc.bias.data[3] = 1000
    with pytest.raises(UserError, match=r"no better than chance.\n.*--allow-chance"):
        fit_toy_detector("msp", network=net, checkpoint=None)
    report = fit_toy_detector("msp", network=net, checkpoint=None, allow_chance=True).report
    assert report[0].startswith("Accuracy on 40 held-out images: ")
