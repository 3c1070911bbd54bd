"""The figures of a report, and the details that they need."""

import matplotlib
import pytest

from openood_replicas.replicas.recipe import load_recipes
from openood_replicas.replicas.sampler import Sampler
from openood_replicas.reporting.details import find_selected_sampler
from openood_replicas.reporting.figures import iter_overlays, plot_gains
from openood_replicas.reporting.plots import (
    COLUMN_WIDTH,
    STYLE,
    compute_mean_roc,
    get_line_style,
    render_figure,
)


def test_overlay_fits_column_with_truetype_fonts_and_distinct_dashes(create_report):
    report = create_report(("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1))
    with matplotlib.rc_context(STYLE):
        (_, _, roc), _ = iter_overlays(report.methods[::2])
        pdf = render_figure(roc, "roc")["roc.pdf"]
    assert b"/Type3" not in pdf and b"/FontFile2" in pdf and roc.get_figwidth() == COLUMN_WIDTH
    lines = roc.axes[0].get_lines()
    assert [line.get_label() for line in lines] == ["MSP", "KNN + 8 replicas"]
    assert len({line.get_linestyle() for line in lines}) == 2
    id_scores, _, *far_sets = (scores.conf for scores in report.runs[0][0].sets.values())
    actual = 100 * compute_mean_roc(id_scores, far_sets).mean()
    assert actual == pytest.approx(report.rows[4]["AUROC"], abs=0.1)


def test_plot_gains_shows_gain_over_matched_baseline(create_report):
    figure = plot_gains(create_report(("mds", 0, 0), ("mds", 8, 1, 1)).methods[1:])
    assert [line.get_ydata().tolist() for axes in figure.axes for line in axes.lines] == [[0], [0]]


def test_line_styles_have_distinct_colors():
    colors = {matplotlib.colors.to_hex(get_line_style(index)["color"]) for index in range(40)}
    assert len(colors) == 40


def test_find_selected_sampler_uses_last_replica_result(create_result):
    samplers = [Sampler(*load_recipes(name)) for name in ("crop", "identity")]
    replica_result, plain_result = create_result("ebo", 1, 0), create_result("msp", 0, 0)
    replica_result.settings["recipe"] = samplers[1].recipe.to_dict()
    assert find_selected_sampler(samplers, [replica_result, plain_result]) is samplers[1]
    assert find_selected_sampler(samplers[:1], [replica_result]) is None
    assert find_selected_sampler(samplers, [plain_result]) is None


def test_block_distances_sum_to_cod_md(run):
    report = run(postprocessor="cod_md", details=True)
    for name, expected in report.runs[0][0].sets.items():
        blocks = report.details[f"blocks/{name}"]
        assert blocks.shape[1] == 4 and -blocks.sum(1) == pytest.approx(expected.conf, abs=1e-4)
