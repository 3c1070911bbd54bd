import pickle

import numpy as np
import pytest
from skimage.color import hed_from_rgb, rgb_from_hed
from support import write_toy_medmnist

from openood_replicas import UserError, evaluate
from openood_replicas.data.array_readers import SHIFTS, apply_shift
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.images import ImageSet
from openood_replicas.data.preprocessing import ResizeCrop
from openood_replicas.networks.base import build_network

CONCENTRATIONS = np.random.default_rng(0).uniform((0.3, 0.3, 0.1), (0.9, 0.9, 0.2), (12, 28, 28, 3))
TILES = (256 * np.exp(-CONCENTRATIONS @ rgb_from_hed) - 1).round().astype(np.uint8)


def load_pixels(images):
    return images.load_pixels(ResizeCrop(28, 28)).permute(0, 2, 3, 1).numpy()


def shift_tiles(tiles, shift, seed=0):
    return load_pixels(apply_shift(ImageSet.from_source(tiles), shift, seed))


@pytest.mark.parametrize("shift", SHIFTS)
def test_shift_depends_only_on_seed_and_load_pixels(shift):
    actual = shift_tiles(TILES, shift)
    assert (actual != TILES).any((1, 2, 3)).all()
    assert np.array_equal(shift_tiles(TILES[:2:-1], shift), actual[:2:-1])
    assert not np.array_equal(shift_tiles(TILES, shift, seed=1), actual)
    unpickled = pickle.loads(pickle.dumps(apply_shift(ImageSet.from_source(TILES), shift, 0)))
    assert np.array_equal(load_pixels(unpickled.select_rows(slice(4, 6))), actual[4:6])
    assert shift_tiles(TILES[..., 0], shift).shape == TILES.shape  # gray images


def test_stain_shift_scales_each_stain_uniformly():
    factors = -np.log((shift_tiles(TILES, "stain") + 1.0) / 256) @ hed_from_rgb / CONCENTRATIONS
    assert factors[..., :2].std((1, 2)).max() < 0.03
    hematoxylin, eosin, residual = factors.mean((1, 2)).T
    for factor in (hematoxylin, eosin):
        assert 0.7 < factor.min() < 1 < factor.max() < 1.42 and np.ptp(factor) > 0.3
    assert abs(hematoxylin - eosin).max() > 0.2 and abs(residual - 1).max() < 0.01


def test_blur_reduces_variance_and_keeps_mean():
    actual = shift_tiles(TILES, "blur")
    assert (actual.std((1, 2)) < 0.9 * TILES.std((1, 2))).all()
    np.testing.assert_allclose(actual.mean((1, 2)), TILES.mean((1, 2)), atol=0.1)


@pytest.mark.parametrize(("name", "classes"), [("pathmnist", 9), ("pathmnist_openset", 6)])
def test_fsood_counts_shifted_sets_as_id(name, classes, tmp_path):
    write_toy_medmnist(tmp_path)
    network, options = build_network("resnet18_32x32", classes, 4), {"precision": "fp32"}
    report = evaluate(network, name, data_root=tmp_path, ood=["breastmnist"], fsood=True, **options)
    sets = report.runs[0][0].sets
    id_names = ["test", "csid/stain", "csid/blur", "csid/jpeg"]
    assert all(np.array_equal(sets[key].label, sets["test"].label) for key in id_names)
    assert len({sets[key].conf.tobytes() for key in id_names}) == 4  # no cache key collides
    assert len({report.provenance["sets"][key]["sha256"] for key in id_names}) == 4


def test_npz_entry_accepts_shift(tmp_path):
    np.savez(path := tmp_path / "tiles.npz", images=TILES, labels=np.arange(12) % 2)

    def open_test_set(**entry):
        return load_benchmark({"num_classes": 2, "test": entry}).test

    assert np.array_equal(
        load_pixels(open_test_set(npz=path, shift="blur", seed=3)), shift_tiles(TILES, "blur", 3)
    )
    with pytest.raises(UserError, match="stian"):
        open_test_set(npz=path, shift="stian")
    with pytest.raises(UserError, match="seed"):
        open_test_set(npz=path, shift="stain", seed=-1)
    with pytest.raises(UserError, match=r"folder set.*shift"):
        open_test_set(folder=tmp_path, shift="stain")
