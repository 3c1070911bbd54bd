"""`fit --ood-train`."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from openood_replicas import UserError, fit_detector, load_detector
from openood_replicas.api.known_bad import open_examples, remove_examples
from openood_replicas.backbones.probe import fit_balanced_head
from openood_replicas.data.sources import open_image_set


@pytest.fixture(scope="module")
def bad_paths(write_tiles, tmp_path_factory):
    """Tiles whose color is near that of the known class `red`."""
    directory = write_tiles(tmp_path_factory.mktemp("bad"), 30, {"bad": (190, 70, 88)}, seed=7)
    return sorted(directory.glob("*/*.png"))


@pytest.mark.usefixtures("tiny_backbone")
@pytest.mark.parametrize("options", [{"early_stop": True}, {"no_classes": True}])
def test_fit_learns_from_examples_and_saves_them(options, tiles, bad_paths, tmp_path):
    options = options | {"id_train": tiles / "known", "precision": "fp32", "device": "cpu"}
    detector = fit_detector(ood_train=bad_paths[:10], **options)
    assert "It has learned from 10 known-bad images." in detector.report
    images = open_image_set([*bad_paths[10:], *sorted((tiles / "new/red").iterdir())])
    [pixels] = detector.scorer.iter_pixels(images, "scoring")
    views = detector.scorer.create_views(pixels)
    scores, _, terms = detector.scorer.score_views(views)
    bounds = detector.scorer.candidate.known_bad_detector.score(views.clean)
    assert roc_auc_score([0] * 20 + [1] * 20, bounds) > 0.85
    assert (scores <= bounds + 1e-5).all()
    torch.testing.assert_close(sum(terms.values()), scores, rtol=1e-5, atol=1e-6)
    assert terms["known_bad"].min() < terms["known_bad"].max() == 0
    detector.save(tmp_path / "d.safetensors")
    actual = load_detector(tmp_path / "d.safetensors", "cpu")(bad_paths[10:])
    assert actual == detector(bad_paths[10:])


@pytest.mark.usefixtures("tiny_backbone")
def test_fit_leaves_examples_out_of_known_images(tiles, used_paths, caplog):
    examples = sorted((tiles / "known/red").iterdir())[:4]
    copies = [path.copy(tiles / f"copy{index}.png") for index, path in enumerate(examples)]
    fit_detector(id_train=tiles / "known", ood_train=copies, postprocessor="msp", precision="fp32")
    assert "Leaving out 4 train images" in caplog.text
    assert used_paths and not used_paths & set(map(str, examples))


def test_fit_requires_training_set_for_examples(net, image_paths, bad_paths):
    options = {"size": 32, "mean": 0.5, "std": 0.25, "postprocessor": "msp"}
    with pytest.raises(UserError, match="--ood-train needs"):
        fit_detector(
            net, {"num_classes": 10}, calibration=image_paths, ood_train=bad_paths, **options
        )


def test_remove_examples_rejects_identical_sets(bad_paths):
    images = open_image_set(bad_paths)
    with pytest.raises(UserError, match="All 30 val images are in --ood-train"):
        remove_examples(images, images, "val")


@pytest.mark.parametrize(
    ("header", "values", "expected_indices"),
    [
        ("image,mark", ["bad", "good", "", "BAD"], [0, 3]),
        ("image,label", ["good", "bad"], [1]),
        ("image,label", ["crack", "stain"], [0, 1]),
    ],
)
def test_open_examples_reads_bad_rows(header, values, expected_indices, bad_paths, tmp_path):
    lines = [f"{path},{value}" for path, value in zip(bad_paths, values, strict=False)]
    (tmp_path / "marks.csv").write_text("\n".join([header, *lines]))
    actual = open_examples(tmp_path / "marks.csv", tmp_path).source
    assert list(map(str, actual)) == [str(bad_paths[index]) for index in expected_indices]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("{},good", "has none"),
        ("{},", "has none"),
        ("{},odd", "line 2: `mark` must be good, bad or empty, got 'odd'"),
        ("{}.gone,bad", "does not exist"),
    ],
)
def test_open_examples_rejects_invalid_marks(row, expected, bad_paths, tmp_path):
    (tmp_path / "marks.csv").write_text(f"image,mark\n{row.format(bad_paths[0])}\n")
    with pytest.raises(UserError, match=expected):
        open_examples(tmp_path / "marks.csv", tmp_path)


def test_fit_balanced_head_matches_scikit_learn():
    labels = torch.tensor([0] * 50 + [1] * 30 + [2] * 4)
    features = torch.randn(84, 5, generator=torch.Generator().manual_seed(0)) + labels[:, None]
    weight, bias = fit_balanced_head(features, labels, 0.1)
    standardized = (features - features.mean(0)) / features.std(0).mean()
    reference = LogisticRegression(C=0.1, class_weight="balanced").fit(standardized, labels)
    actual = (features @ weight.T + bias).softmax(1)
    np.testing.assert_allclose(actual, reference.predict_proba(standardized), atol=5e-3)
