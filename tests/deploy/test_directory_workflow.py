"""From one directory of images to verdicts, with the default backbone."""

import csv
import inspect
import io
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import read_code_blocks
from torch import nn

from openood_replicas import UserError, fit_detector, load_detector
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.cli import main
from openood_replicas.config.options import FIT_OPTIONS
from openood_replicas.data.images import ImageSet
from openood_replicas.data.listing import list_image_files
from openood_replicas.deploy.calibration import Guarantee
from openood_replicas.networks.base import build_network

pytestmark = pytest.mark.usefixtures("tiny_backbone")
RED, BLUE = {".": (190, 70, 70)}, {".": (70, 70, 190)}


def run_command(*arguments):
    assert not main(list(map(str, arguments)))


def get_flagged_fraction(detector, directory):
    return np.mean([verdict.is_ood for verdict in detector(directory)])


def test_fit_and_score_classify_known_tiles_and_flag_outliers(tiles, tmp_path, capsys, caplog):
    run_command("fit", "--id-train", tiles / "known", "--output", path := tmp_path / "d")
    fit_output = capsys.readouterr().out
    assert "78 fit the detector, 12 scale it and 30 calibrate it" in caplog.text
    assert "timm:test_vit, at 16 px" in caplog.text and "at most 5% of new images" in fit_output
    assert re.search(r"  blue +100.0% of 14\n", fit_output)
    run_command("score", path, tiles / "new")
    output = capsys.readouterr()
    rows = list(csv.DictReader(output.out.splitlines()))
    ood_rows = [row for row in rows if Path(row["image"]).parent.name == "odd"]
    id_rows = [row for row in rows if row not in ood_rows]
    assert [(row["verdict"], row["replicas"]) for row in ood_rows] == [("OOD", "2")] * 6
    assert all(row["class"] == Path(row["image"]).parent.name for row in id_rows)
    _, limit = Guarantee(30, 0.05).compute_range(60, confidence=0.998)
    assert np.mean([row["verdict"] == "OOD" for row in id_rows]) <= limit
    assert "of 66 images" in output.err and "3.2% would be expected" in output.err


def test_documented_commands_run(tiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in (("known", "known"), ("new", "new"), ("good", "shifted_good")):
        shutil.copytree(tiles / source, name)
    for _, code in read_code_blocks("docs/deployment.md#From one directory"):
        for line in code.splitlines():
            run_command(*shlex.split(line)[1:])
    assert len(Path("new.csv").read_text().splitlines()) == 1 + 66


def test_group_stays_in_one_split_and_is_stored(tiles, tmp_path, used_paths, capsys):
    options = {"group": r"(slide\d)_", "pictures": False, "precision": "fp32"}
    detector = fit_detector(id_train=tiles / "known", **options)
    unused_paths = sorted(set(list_image_files(tiles / "known")) - used_paths)
    actual = sorted(verdict.score for verdict in detector(unused_paths))
    assert actual == pytest.approx(detector.calibration.tolist(), abs=1e-3)
    slides = [{Path(path).name[:6] for path in paths} for paths in (used_paths, unused_paths)]
    assert not slides[0] & slides[1]
    assert "amount to 3 equal groups" in detector.report[-1] and detector.reference_images is None

    detector.save(path := tmp_path / "d")
    run_command("score", path, tiles / "shifted")
    assert "amount to 10 equal groups" in capsys.readouterr().err
    run_command("score", path, tiles / "new", "--group", "^[^/]+", "--fdr", 0.1)
    assert "With 3 calibration groups, --fdr 0.1 can flag nothing" in capsys.readouterr().err
    arrays = [np.array(Image.open(path)) for path in list_image_files(tiles / "new/red")]
    detector = load_detector(path)
    assert "Add --group" in detector.score_batch(arrays).summary
    with pytest.raises(UserError, match="Add --group"):
        detector.calibrate(arrays)
    assert detector.calibrate(arrays, group=np.arange(20) % 5).group_count == 5


def test_fit_keeps_copies_in_one_split(write_tiles, tmp_path, used_paths):
    for path in list(write_tiles(tmp_path / "known", 50, RED).iterdir()):
        shutil.copy(path, path.with_suffix(".copy.png"))
        ImageOps.mirror(Image.open(path)).save(path.with_suffix(".mirror.png"))
    # A random network's features do not rank a mirrored copy first.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("openood_replicas.data.duplicates._CANDIDATE_COUNT", 100)
        detector = fit_detector(id_train=tmp_path / "known", precision="fp32", pictures=False)
    used_originals = {Path(path).name.partition(".")[0] for path in used_paths}
    assert len(used_paths) == 3 * len(used_originals) == 3 * 31 and len(detector.calibration) == 19


def test_fit_decodes_with_num_workers(write_tiles, tmp_path, monkeypatch):
    load_pixels, actual = ImageSet.load_pixels, set()

    def record_worker_count(images, resize_crop, pool=None, *arguments, **keywords):
        actual.add(pool and pool.worker_count)
        return load_pixels(images, resize_crop, pool, *arguments, **keywords)

    monkeypatch.setattr(ImageSet, "load_pixels", record_worker_count)
    known = write_tiles(tmp_path / "known", 24, RED)
    fit_detector(id_train=known, false_alarm_rate=0.5, precision="fp32", num_workers=0)
    assert actual == {0}


def test_flat_directory_is_scored_by_distance_over_whole_frame(write_tiles, tmp_path):
    known, size = tmp_path / "known", (40, 80)
    fit_detector(id_train=write_tiles(known, 60, RED, size=size), precision="fp32").save(
        tmp_path / "d"
    )
    detector = load_detector(tmp_path / "d")
    assert detector.scorer.model.resize_crop.image_size == 32 and "knn" in repr(detector)
    assert get_flagged_fraction(detector, write_tiles(tmp_path / "odd", 5, BLUE, size=size)) == 1
    assert get_flagged_fraction(detector, write_tiles(tmp_path / "new", 20, RED, 1, size)) < 0.3
    pixels = np.array(Image.open(known / "slide0_0.png"))
    pixels[:, :18] = pixels[:, -18:] = 0
    assert detector(pixels).is_ood
    assert Image.open(io.BytesIO(detector.reference_images.get_jpeg(0))).size[0] >= 40


def test_fit_errors_name_their_fix(fails, tiles, write_tiles, tmp_path):
    fit, known = ["fit", "-o", tmp_path / "d", "--id-train"], tiles / "known"
    small_set = write_tiles(tmp_path / "small", 5, seed=9)
    assert "At least 48 known images are needed, and there are 15" in fails(*fit, small_set)
    assert "At least 248" in fails(*fit, small_set, "--false-alarm-rate", 0.01)
    torch.save(build_network("resnet18_32x32", 3, 4).state_dict(), weights := tmp_path / "net.pt")
    assert "--id-val" in fails(*fit, known, "--checkpoint", weights)
    assert "msp needs classes" in fails(*fit, known, "--no-classes", "--postprocessor", "msp")
    assert "zero-shot needs classes" in fails(*fit, known, "--no-classes", "--head", "zero-shot")
    assert "does not match" in fails(*fit, known, "--group", "patient")
    assert "regular expression" in fails(*fit, known, "--group", "*_")
    assert re.search(r"three groups.\n.*--no-classes", fails(*fit, known, "--group", "^[^/]+"))
    message = fails(*fit, known, "--id-val", small_set, "--group", r"slide\d")
    assert "both training and validation" in message


def test_calibrate_corrects_shift_when_allowed(tile_detector_path, tiles, tmp_path, capsys, fails):
    path = Path(shutil.copy(tile_detector_path, tmp_path))
    run_command("score", path, tiles / "shifted")
    assert "the batch as a whole has shifted" in capsys.readouterr().err
    assert "--allow-shift" in fails("calibrate", path, tiles / "shifted_good")
    run_command("calibrate", path, tiles / "shifted_good", "--allow-shift")
    assert (tmp_path / "d.old1.safetensors").read_bytes() == tile_detector_path.read_bytes()
    run_command("score", path, tiles / "shifted")
    assert "has shifted" not in capsys.readouterr().err
    old, new = load_detector(tile_detector_path), load_detector(path)
    image = list_image_files(tiles / "new")[0]
    assert len(new.calibration) == 60 and new(image).score == old(image).score
    # Of the directory that it was fitted on, only the calibration images are accepted.
    assert torch.allclose(old.calibrate(tiles / "known").calibration, old.calibration)
    assert "at least 19" in fails("calibrate", path, tiles / "new/odd")


def test_commands_need_pixel_range_for_12_bit_files(tile_detector_path, tmp_path, fails, capsys):
    images = np.random.default_rng(0).integers(0, 256, (20, 12, 12), np.uint8)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels.astype(np.uint16) * 16).save(tmp_path / f"{index:02}.png")
    for command in ("score", "calibrate"):
        assert "--pixel-range 0 4095" in fails(command, tile_detector_path, tmp_path)
    run_command("score", tile_detector_path, tmp_path, "--pixel-range", 0, 4080)
    actual = [float(row["score"]) for row in csv.DictReader(capsys.readouterr().out.splitlines())]
    expected = [verdict.score for verdict in load_detector(tile_detector_path)(list(images))]
    assert actual == pytest.approx(expected)


def test_fdr_flags_outliers_or_explains_why_not(tile_detector_path, tiles, capsys):
    paths = list_image_files(tiles / "new/odd") + list_image_files(tiles / "new/red")[:4]
    assert all(verdict.is_ood for verdict in load_detector(tile_detector_path)(paths, fdr=0.1)[:6])
    run_command("score", tile_detector_path, tiles / "new", "--fdr", 0.1)
    output = capsys.readouterr()
    assert ",OOD," not in output.out and "unless at least 22 images stand out" in output.err


@pytest.fixture(scope="module")
def bf16_detector_path(tiny_backbone, tiles, tmp_path_factory):
    """PyTorch emulates bf16, so this works on any CPU."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("deploy.scorer", "api.fit_defaults"):
            patch.setattr(f"openood_replicas.{module}.get_fastest_precision", lambda device: "bf16")
        path = tmp_path_factory.mktemp("bf16") / "d"
        fit_detector(id_train=tiles / "known", device="cpu").save(path)
        yield path


def test_each_precision_has_separate_calibration_scores(bf16_detector_path, tiles, monkeypatch):
    bf16, fp32 = (load_detector(bf16_detector_path, "cpu", precision=p) for p in ("auto", "fp32"))
    assert bf16.scorer.precision == "bf16" and not torch.allclose(
        bf16.calibration, fp32.calibration
    )
    for detector in (bf16, fp32):
        actual = detector.calibrate(tiles / "known").calibration
        assert torch.allclose(actual, detector.calibration, atol=1e-4)
    bf16.reference_features["bf16"][0, 0] += 0.01  # as on a CPU that rounds in another order
    bf16.save(other_path := bf16_detector_path.with_name("other"))
    assert load_detector(other_path, "cpu").scorer.precision == "fp32"
    monkeypatch.setattr(
        "openood_replicas.deploy.scorer.get_fastest_precision", lambda device: "fp32"
    )
    assert torch.equal(load_detector(bf16_detector_path, "cpu").calibration, fp32.calibration)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_bf16_verdict_is_independent_of_batch(
    thread_count, bf16_detector_path, tiles, monkeypatch, request
):
    detector, forward = load_detector(bf16_detector_path, "cpu"), TorchBackbone._run_network
    original_thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_thread_count))
    torch.set_num_threads(thread_count)
    # This simulates kernels that are selected by the batch size and round differently.
    monkeypatch.setattr(
        TorchBackbone,
        "_run_network",
        lambda self, x, worker: forward(self, x + len(x) / 500, worker),
    )
    paths = list_image_files(tiles / "new")
    for expected, path in list(zip(detector(paths), paths, strict=True))[::11]:
        score = pytest.approx(expected.score, abs=1e-5)
        contributions = pytest.approx(expected.contributions, abs=1e-5)
        assert detector(path) == replace(expected, score=score, contributions=contributions)


def test_int8_detector_is_saved_with_fp32_fallback(tiles, tmp_path, monkeypatch):
    pytest.importorskip("openvino")

    def create_network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    monkeypatch.setattr(
        "openood_replicas.engine.precision.measure_auroc_differences", lambda *_: {}
    )
    sets = {"train": tiles / "known", "val": tiles / "shifted", "mean": 0.5, "std": 0.5}
    detector = fit_detector(create_network(), sets, "mds", size=8, precision="int8", device="cpu")
    detector.save(path := tmp_path / "d")
    int8, paths = load_detector(path, "cpu", create_network()), list_image_files(tiles / "new")[::6]
    assert int8.scorer.precision == "int8" and int8(paths) == detector(paths)
    assert [int8(image).p_value for image in paths] == [verdict.p_value for verdict in int8(paths)]
    monkeypatch.setattr("openood_replicas.deploy.scorer.find_spec", lambda name: None)
    fp32 = load_detector(path, "cpu", create_network())
    assert fp32.scorer.precision == "fp32" and not torch.equal(fp32.calibration, int8.calibration)


def test_fit_detector_documents_every_option():
    parameters = inspect.signature(fit_detector).parameters
    expected = dict.fromkeys(FIT_OPTIONS) | dict.fromkeys(["pictures", "sweep", "cache"], True)
    expected |= dict.fromkeys(
        ["no_classes", "early_stop", "allow_chance", "tvs_pretrained", "download", "compile"], False
    )
    actual = {name: parameter.default for name, parameter in parameters.items()}
    assert actual == expected
    assert re.findall(r"^    (\w+): ", inspect.getdoc(fit_detector), re.M) == list(FIT_OPTIONS)
