"""Write a report directory (an HTML page, tables and figures) and an experiment's summary."""

import base64
import json
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from ..files import check_output_group, check_outputs, write_output_group
from . import leaderboard, tables, text
from .comparison import (
    NO_RESAMPLES,
    Comparison,
    compare_methods,
    create_default_comparison,
    describe_leads,
)
from .figures import NamedFigure, iter_figures, iter_overlays, plot_variants
from .method_results import MethodResult, find_method, list_mismatch_notes, mark_ambiguous_names
from .methods_section import MethodsSection
from .paper_table import format_paper_table
from .plots import STYLE, render_figure
from .report import COST_LEGEND, Report, get_details_path
from .rows import GAIN, OVER_PLAIN
from .titles import format_bibtex, get_set_title

Variants = Sequence[tuple[dict[str, Any], Report]]  # each variant's parameters and report
PAGE, SUMMARY = "index.html", "summary.md"
_TABLE, _REFERENCES = "table.tex", "references.bib"
_NO_DETAILS = "For ROC curves, histograms and example images, run eval again with --details."
_SUMMARY_METRICS = ("AUROC", "FPR@95_ID_positive", "TNR@95", GAIN, OVER_PLAIN)
_COST_TITLES = {
    "forward_passes": "Forward passes",
    "network_ms": "Network (ms)",
    "detector_ms": "Detector (ms)",
}


def check_experiment_outputs(directory: Path, results_paths: Sequence[Path]) -> None:
    """Check that `write_report`, `write_summary` and each results file can be written."""
    check_output_group(directory, "report", [PAGE, _TABLE, _REFERENCES])
    check_output_group(directory, "summary", [SUMMARY])
    check_outputs(*results_paths, *map(get_details_path, results_paths))


def write_report(
    reports: Sequence[Report],
    directory: Path,
    plot: Sequence[str] = (),
    compare: Sequence[str] = (),
    positive: str = "ood",
) -> Path:
    """Return the page's path. `plot` and `compare` name methods. `positive` is FPR95's class."""
    check_output_group(directory, "report", [PAGE, _TABLE, _REFERENCES])
    methods = mark_ambiguous_names(method for report in reports for method in report.methods)
    comparison = compare_methods(methods, compare) if compare else None
    overlays = iter_overlays([find_method(methods, name) for name in plot]) if plot else ()
    latex = format_paper_table(reports, positive)
    files = {_TABLE: latex.encode()}
    with matplotlib.rc_context(STYLE):
        images = _render_figures(overlays, "", files)
        sections = [_create_section(report, positive, files) for report in reports]
    paragraphs = [section["paragraph"] for section in sections]
    references = format_bibtex(key for paragraph in paragraphs for key in paragraph.citation_keys)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        sections=sections,
        comparison=_replace_names(comparison, methods),
        images=images,
        latex=latex,
        references=references,
        uncited=list(dict.fromkeys(name for paragraph in paragraphs for name in paragraph.uncited)),
        gain_legend=text.GAIN_LEGEND,
        cost_legend=COST_LEGEND,
        over_plain_legend=text.OVER_PLAIN_LEGEND,
    )
    files |= {_REFERENCES: references.encode(), PAGE: page.encode()}
    write_output_group(directory, "report", files)
    return directory / PAGE


def write_summary(variants: Variants, directory: Path) -> Path:
    """Write a table for each metric, and a figure if one numeric parameter varies."""
    overview = []
    for variant, report in variants:
        cells = {key: str(value) for key, value in variant.items()}
        cells["checkpoints"] = str(len(report.provenance["runs"]))
        cells["warnings"] = " ".join([*report.warnings, *list_mismatch_notes(report.methods)])
        overview.append(cells)
    markdown, files = tables.format_markdown(overview) + "\n", {}
    for metric in _SUMMARY_METRICS:
        if table := _create_variant_table(variants, metric):
            markdown += f"## {metric}\n\n{tables.format_markdown(table)}\n"
            files[f"{metric.replace('@', '')}.tex"] = tables.format_latex(table).encode()
    match list(variants[0][0].items()):
        case [(parameter, int() | float())]:
            reports = {variant[parameter]: report for variant, report in variants}
            with matplotlib.rc_context(STYLE):
                files |= render_figure(plot_variants(parameter, reports), "strength")
    write_output_group(directory, "summary", files | {SUMMARY: markdown.encode()})
    return directory / SUMMARY


def _render_figures(
    named_figures: Iterable[NamedFigure], prefix: str, files: dict[str, bytes]
) -> list[tuple[str, str, str]]:
    """Add each figure to `files`, and return its path without a suffix, caption and base64 PNG."""
    images = []
    for stem, caption, figure in named_figures:
        name = prefix + stem
        files.update(render_figure(figure, name))
        images.append((name, caption, base64.b64encode(files[f"{name}.png"]).decode()))
    return images


def _create_section(report: Report, positive: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Add the files of `report` to `files`, and return its template variables."""
    methods, paragraph = report.methods, MethodsSection(report, positive)
    files[f"{report.name}/{_TABLE}"] = format_paper_table([report], positive).encode()
    files[f"{report.name}/method.tex"] = paragraph.to_latex().encode()
    section_tables = {
        "results": _create_results_table(methods),
        "checkpoints": _create_checkpoint_table(methods),
        "cost": _create_cost_table(methods),
        "leaderboard": leaderboard.create_leaderboard_table(methods),
    }
    for stem, table in section_tables.items():
        if table:
            files[f"{report.name}/{stem}.md"] = tables.format_markdown(table).encode()
            files[f"{report.name}/{stem}.tex"] = tables.format_latex(table).encode()
    notices = report.warnings
    if not report.resamples:
        notices.append(f"This file {NO_RESAMPLES}")
    if not report.details:
        notices.append(_NO_DETAILS)
    return section_tables | {
        "report": report,
        "images": _render_figures(iter_figures(report), f"{report.name}/", files),
        "heading": text.format_heading(report.provenance),
        "sizes": tables.format_set_sizes(report.provenance["sets"]),
        "notices": notices,
        "methods": methods,
        "columns": list(text.iter_summary_columns(methods)),
        "mismatch_notes": list_mismatch_notes(methods),
        "leads": describe_leads(methods),
        "comparison": _replace_names(create_default_comparison(methods), methods),
        "ranking_violations": leaderboard.list_ranking_violations(report.provenance),
        "paragraph": paragraph,
        "provenance_json": json.dumps(report.provenance, indent=1),
    }


def _replace_names(
    comparison: Comparison | None, methods: Sequence[MethodResult]
) -> Comparison | None:
    """Return `comparison` with titles in place of the command line's names."""
    if not comparison:
        return None
    titles = {method.name: method.title for method in methods}
    table = [
        {key: titles[cells[key]] for key in ("Method", "Against")}
        | {"Set": get_set_title(cells["Set"]), "AUROC difference": cells["AUROC difference"]}
        for cells in comparison.table
    ]
    return Comparison(table, comparison.caption)


def _create_checkpoint_table(methods: Sequence[MethodResult]) -> tables.Table:
    table = []
    for method in methods:
        for group in method.groups:
            aurocs = enumerate(method.rows[group].get("AUROC_per_checkpoint", []))
            if cells := {f"Checkpoint {index}": f"{auroc:.2f}" for index, auroc in aurocs}:
                table.append({"Method": method.title, "Set": get_set_title(group)} | cells)
    return table


def _create_cost_table(methods: Sequence[MethodResult]) -> tables.Table:
    table = []
    for method in (method for method in methods if method.cost):
        cells = {_COST_TITLES[key]: f"{x:.4g}" for key, x in method.cost.items()}
        table.append({"Method": method.title} | cells)
    return tables.fill_missing_cells(table)


def _create_results_table(methods: Sequence[MethodResult]) -> tables.Table:
    table, comments = [], []
    for method in methods:
        for row in method.rows.values():
            labels = {"Method": method.title, "Set": get_set_title(row["dataset"])}
            table.append(labels | tables.format_metric_cells(row))
            comments.append(_add_mismatch_label(method.format_hyperparameters(), method))
    table = tables.fill_missing_cells(table)
    if any(comments):
        for cells, comment in zip(table, comments, strict=True):
            cells["hyperparameters"] = comment
    return table


def _create_variant_table(variants: Variants, metric: str) -> tables.Table:
    """Return a row for each variant and method, with a column of `metric` for each OOD set."""
    table = []
    for variant, report in variants:
        for method in report.methods:
            row = method.rows[method.groups[0]]
            if metric in row:
                cells = {key: str(value) for key, value in variant.items()}
                cells["detector"] = _add_mismatch_label(method.base + method.variant_title, method)
                cells["replicas"] = str(method.replicas)
                cells |= {key: tables.format_metric(row, key) for key in ("ACC", "ACC_replicas")}
                cells |= {name: tables.format_metric(r, metric) for name, r in method.rows.items()}
                table.append(cells)
    return tables.fill_missing_cells(table)


def _add_mismatch_label(cell: str, method: MethodResult) -> str:
    return f"{cell} (differs in more than replicas)".lstrip() if method.marker else cell
