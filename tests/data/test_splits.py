import numpy as np
import pytest

from openood_replicas import UserError
from openood_replicas.data.images import ImageSet
from openood_replicas.data.splits import (
    draw_splits,
    rank_within_class,
    read_grouping,
    select_validation_rows,
)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_draw_splits_stratifies_and_keeps_rare_class(is_grouped):
    labels = np.repeat([0, 1, 2], [800, 200, 2])
    groups = [f"{label}-{row // 10}" for row, label in enumerate(labels)] if is_grouped else None
    masks = np.array(draw_splits(labels, [250, 100], groups))
    assert not masks[:, labels == 2].any() and not masks.all(0).any()
    for label in (0, 1):
        actual = masks[:, labels == label].mean(1)
        assert actual == pytest.approx([0.25, 0.1], abs=0.06 if is_grouped else 0.01)
    if is_grouped:
        assert not np.ptp(masks[:, :1000].astype(int).reshape(2, -1, 10), axis=2).any()


def test_select_validation_rows_takes_fifth_of_each_class():
    labels = np.random.default_rng(0).permutation(np.repeat(range(6), [1, 2, 3, 11, 40, 97]))
    expected = rank_within_class(labels) < np.array([0, 0, 1, 3, 8, 20])[labels]
    assert np.array_equal(select_validation_rows(labels), expected)


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffile;patient\r\n.\\a\\1.png; P 1\r\nb/1.png;P2\r\n\r\n",
        'Group,stain,Image\nP 1,x,"known/a/1.png"\nP2,y,b/1.png',
    ],
)
def test_read_grouping_reads_spreadsheet_exports(text, tmp_path):
    (path := tmp_path / "groups.csv").write_bytes(text.encode())
    grouping = read_grouping(str(path))
    assert grouping(ImageSet.from_source(["known/a/1.png", "known/b/1.png"])) == ["P 1", "P2"]
    with pytest.raises(UserError, match="no group for"):
        grouping(ImageSet.from_source(["known/aa/1.png"]))


def test_read_grouping_matches_common_directory_of_single_group():
    actual = read_grouping(r"slide\d")(
        ImageSet.from_source(["new/slide3/a.png", "new/slide3/b.png"])
    )
    assert actual == ["slide3", "slide3"]


def test_read_grouping_accepts_one_group_per_image():
    images = ImageSet.from_source(["a.png", "b.png", "c.png"])
    assert read_grouping([7, 8, 9])(images.select_rows(slice(1, 3))) == ["8", "9"]
    with pytest.raises(UserError, match="has 2 entries"):
        read_grouping([7, 8])(images)
