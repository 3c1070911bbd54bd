"""Rank a run among OpenOOD's published results, and create rows for the leaderboard's site."""

import csv
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config.yaml_files import CONFIG_DIRECTORY, read_yaml
from ..errors import UserError
from ..files import format_csv, write_output_group
from ..names import REPLACED
from ..results import Result
from .method_results import MethodResult, Provenance, list_method_results
from .rows import GROUPS, Runs, compute_rows
from .tables import Table, format_metric
from .titles import get_leaderboard_alias

SUBMISSION_COLUMNS = [
    "Training",
    "Postprocessor",
    "Near-OOD_AUROC",
    "Far-OOD_AUROC",
    "ID_Accuracy",
    "Outlier_Data",
    "Arch",
    "Additional_Description",
]
LINK_PLACEHOLDER = "LINK_TO_THE_PAPER"
REPRODUCTION_TOLERANCE = 0.1  # in AUROC points
_MAX_FILE_NAME_BYTES = 255
_UNSAFE_CHARACTERS = re.compile("[/<>&]")  # The site uses cells in file names and unescaped HTML.


class Submission(NamedTuple):
    """The lines to add to the leaderboard's repository."""

    file: str
    rows: list[list[str]]  # with the columns `SUBMISSION_COLUMNS`
    papers: dict[str, str]  # the aliases and links that utils/papers.csv lacks


def compute_leaderboard_provenance(runs: Runs, provenance: Provenance) -> Provenance:
    """Return a `leaderboard` entry with rows that omit the ID sets that the board omits, or {}."""
    board = _find_board(provenance) if runs and provenance["shipped_benchmark"] else {}
    if not board or "leaderboard" in provenance:
        return {}
    if not (extra_sets := _list_extra_sets(provenance, board)):
        return {}

    def drop_extra_sets(result: Result) -> Result:
        names = [name for name in result.sets if name not in extra_sets]
        matched = {name: result.matched[name] for name in names} if result.matched else None
        return replace(result, sets={name: result.sets[name] for name in names}, matched=matched)

    rows = compute_rows([list(map(drop_extra_sets, run)) for run in runs])
    return {"leaderboard": {"without": extra_sets, "rows": rows}}


def list_ranking_violations(provenance: Provenance) -> list[str]:
    """Return the reasons why a run cannot be ranked on its leaderboard."""
    name, sets, board = provenance["benchmark"], provenance["sets"], _find_board(provenance)
    if not board or not provenance["shipped_benchmark"]:
        if provenance["fsood"]:
            name += " full-spectrum"
        return [f"{name} is not one of the leaderboard's six benchmarks as shipped"]
    reasons = []
    if (extra := _list_extra_sets(provenance, board)) and "leaderboard" not in provenance:
        reasons.append(
            f"the board does not count {extra[0]}, so run `eval` again with this release"
        )
    for key, expected_count in board["images"].items():
        if key in sets and sets[key]["images"] != expected_count:
            reasons.append(f"{key} has {sets[key]['images']} images, not {expected_count}")
        elif key not in sets and key != "train":  # Logit detectors do not open the training set.
            reasons.append(f"{key} is missing")
    for run in provenance["runs"]:
        arch = board["archs"].get(run["arch"].removesuffix("_cosine"))
        if run["width"] is None:
            reasons.append(f"{run['arch']} cannot be checked: give its weights as a checkpoint")
        elif not arch or run["width"] != arch["width"]:
            reasons.append(f"the network is not a full-width {' or '.join(board['archs'])}")
        elif _get_resize_crop(run) not in arch["framings"]:
            expected = "resized to {0} px ({2}) and cropped to {1}".format(*arch["framings"][0])
            reasons.append(f"the images are not {expected}")
        if run.get("extra_backbone"):
            reasons.append("--extra-backbone adds a second network, so the run is not post-hoc")
        if run.get("head") == "zero-shot":
            reasons.append("a zero-shot head is not post-hoc")
        if run["training_finished"] is False:
            reasons.append("the training is unfinished")
    return list(dict.fromkeys(reasons))


def create_leaderboard_table(methods: Sequence[MethodResult]) -> Table:
    """Sort one report's `methods` and the published rows by near AUROC. Unranked ones are last."""
    if not (board := _find_board(methods[0].provenance)):
        return []
    snapshot = "{source}, {date}".format(**_read_names()["snapshot"])
    rows = [
        [name, row["near"], row["far"], snapshot, f"{row['arch']}; {row['note']}".rstrip("; ")]
        for name, row in _read_published_rows(board).items()
    ]
    unranked_rows: list[list[str]] = []
    is_ranked = not list_ranking_violations(methods[0].provenance)
    for method in _list_board_methods(methods):
        cells = [method.title, *_format_aurocs(method)]
        if is_ranked:
            rows.append([*cells, "this run", _describe_method(method, board)])
        else:
            source = "this run: not comparable"
            unranked_rows.append([*cells, source, _describe_method(method, board)])
    rows.sort(key=lambda row: -float(row[1].split()[0]))
    columns = ("Method", "Near AUROC", "Far AUROC", "Source", "Settings")
    return [dict(zip(columns, row, strict=True)) for row in rows + unranked_rows]


def compare_with_published(methods: Sequence[MethodResult]) -> tuple[Table, str]:
    """Return a table of one report's `methods` with published AUROCs and ranks, and its caption.

    The table is empty if the run is not comparable. So is the caption, if there is no board.
    """
    if not (board := _find_board(provenance := methods[0].provenance)):
        return [], ""
    if reasons := list_ranking_violations(provenance):
        return [], f"Not comparable with OpenOOD's leaderboard: {reasons[0]}."
    published = _read_published_rows(board)
    table = [_compare_method(method, published) for method in _list_board_methods(methods)]
    caption = (
        f"The rank is by near AUROC, among the post-hoc {board['arch']['title']} rows of OpenOOD's "
        f"{board['file']} leaderboard of {_read_names()['snapshot']['date']}. Reproduced means "
        f"that both AUROCs are within {REPRODUCTION_TOLERANCE} of the published ones."
    )
    for name, row in published.items():
        if row["note"]:
            caption += f" The rank counts {name} ({row['near']}), which is {row['note']}."
    if extra_sets := _list_extra_sets(provenance, board):
        caption += f" Like the board, this table omits {', '.join(extra_sets)}."
    return table, caption


def _compare_method(method: MethodResult, published: dict[str, dict[str, str]]) -> dict[str, str]:
    near, far = (f"{method.rows[group]['AUROC']:.2f}" for group in GROUPS)
    cells = {"": method.name, "Near / far": f"{near} / {far}", "Published": "", "Reproduced": ""}
    row = None if method.replicas else published.get(get_leaderboard_alias(method.base) or "")
    if row:
        differences = [float(near) - float(row["near"]), float(far) - float(row["far"])]
        is_reproduced = round(max(map(abs, differences)), 2) <= REPRODUCTION_TOLERANCE
        cells["Published"] = f"{row['near']} / {row['far']}"
        cells["Reproduced"] = (
            "yes" if is_reproduced else "no ({:+.2f} / {:+.2f})".format(*differences)
        )
    other_aurocs = [float(other["near"]) for other in published.values() if other is not row]
    rank = 1 + sum(auroc > float(near) for auroc in other_aurocs)
    return cells | {"Rank": f"{rank} of {len(other_aurocs) + 1}"}


def write_submissions(
    reports: Sequence[Sequence[MethodResult]], training: str, directory: Path
) -> list[Path]:
    """Write the unpublished rows and papers of the comparable `reports`, and return the paths."""
    tables: dict[str, list[Sequence[str]]] = {}
    papers: dict[str, str] = {}
    for methods in reports:
        if reasons := list_ranking_violations(provenance := methods[0].provenance):
            message = f"{methods[0].report_name} gets no submission: {reasons[0]}."
            logging.getLogger(__name__).warning(message)
            continue
        submission = create_submission([methods], training)
        published = _read_published_rows(_find_board(provenance))
        rows = tables.setdefault(f"submission/{submission.file}", [SUBMISSION_COLUMNS])
        rows += [row for row in submission.rows if row[1] not in published]
        papers |= submission.papers
    if papers:
        tables["submission/utils/papers.csv"] = [("Alias", "Link"), *papers.items()]
    files = {name: format_csv(rows).encode() for name, rows in tables.items()}
    write_output_group(directory, "submission", files)
    return [directory / name for name in files]


def create_submission(reports: Sequence[Sequence[MethodResult]], training: str) -> Submission:
    """Return the rows for the methods of each of `reports`, with `training` as their Training."""
    if _UNSAFE_CHARACTERS.search(training):
        raise UserError(f"--submission is '{training}', but the board cannot show / < > or &.")
    names = _read_names()
    files, papers = set(), {}
    rows: dict[tuple[str, ...], list[str]] = {}  # by the cells that the site deduplicates on
    for methods in reports:
        if reasons := "; ".join(list_ranking_violations(methods[0].provenance)[:3]):
            raise UserError(f"{methods[0].report_name} cannot go on the leaderboard: {reasons}.")
        board = _find_board(methods[0].provenance)
        files.add(f"results/{board['file']}.csv")
        if len(files) > 1:
            raise UserError(
                f"The results belong in {' and '.join(sorted(files))}. Submit one board at a time."
            )
        for method in _list_board_methods(methods):
            aliases = [get_leaderboard_alias(method.base) or method.base.upper()]
            if method.replicas:
                aliases.append("ReplicaMedian")
            for alias in aliases:
                if alias not in names["known"]:
                    papers[alias] = names["links"].get(alias, LINK_PLACEHOLDER)
            name, arch = " + ".join(aliases), board["arch"]["title"]
            max_bytes = _MAX_FILE_NAME_BYTES - len(f"{training}_{name}_{arch}_.json".encode())
            description = _UNSAFE_CHARACTERS.sub("-", _describe_method(method, board))
            if len(description.encode()) > max_bytes:
                description = description.encode()[: max_bytes - 3].decode(errors="ignore") + "..."
            accuracy = format_metric(method.rows["nearood"], "ACC")
            row = [training, name, *_format_aurocs(method), accuracy, "No", arch, description]
            if rows.setdefault((name, arch, description), row) != row:
                raise UserError(
                    f"Two rows for {name} differ only in their metrics. "
                    "Submit each file under its own training name."
                )
    return Submission(files.pop(), list(rows.values()), papers)


def _read_names() -> dict[str, Any]:
    return read_yaml(CONFIG_DIRECTORY / "leaderboard/names.yml")


def _read_published_rows(board: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return the post-hoc rows for the file and the architecture of `board`, by method."""
    with (CONFIG_DIRECTORY / "leaderboard/published.csv").open(encoding="utf-8") as file:
        return {
            row["method"]: row
            for row in csv.DictReader(file)
            if (row["board"], row["arch"]) == (board["file"], board["arch"]["title"])
        }


def _find_board(provenance: Provenance) -> dict[str, Any]:
    """Return the entry of boards.yml, or {}. Its `arch` is the run's, or else the board's first."""
    board = read_yaml(CONFIG_DIRECTORY / "leaderboard/boards.yml").get(provenance["benchmark"])
    if not board or (provenance["fsood"] and "fsood" not in board):
        return {}
    if provenance["fsood"]:
        images = board["images"] | board["fsood"]["images"]
        board = board | {"file": board["fsood"]["file"], "images": images}
    name = provenance["runs"][0]["arch"].removesuffix("_cosine")
    return board | {"arch": board["archs"].get(name) or next(iter(board["archs"].values()))}


def _list_extra_sets(provenance: Provenance, board: dict[str, Any]) -> list[str]:
    return [s for s in provenance["sets"] if s.startswith("csid/") and s not in board["images"]]


def _get_resize_crop(run: dict[str, Any]) -> list[Any]:
    preprocessing = run["preprocessing"] or {}  # External features have none.
    return [preprocessing.get(key) for key in ("pre_size", "image_size", "interpolation")]


def _list_board_methods(methods: Sequence[MethodResult]) -> list[MethodResult]:
    """Return the `methods` that have both groups, with the rows that the board counts."""
    provenance = methods[0].provenance
    if "leaderboard" in provenance:
        board_methods = list_method_results(provenance["leaderboard"]["rows"])
        methods = [replace(method, rows=board_methods[method.index].rows) for method in methods]
    return [method for method in methods if len(method.groups) == len(GROUPS)]


def _format_aurocs(method: MethodResult) -> list[str]:
    return [format_metric(method.rows[group], "AUROC") for group in GROUPS]


def _describe_method(method: MethodResult, board: dict[str, Any]) -> str:
    """Return the settings that the name of `method` does not imply."""
    run, default_bank = method.provenance["runs"][0], method.provenance["bank"]
    parts = [method.format_settings(include_bank=False)]
    if run.get("weights"):
        parts.append(f"weights {run['weights']}")
    resize_crop = _get_resize_crop(run)
    if resize_crop[0] and resize_crop != board["arch"]["framings"][0]:
        parts.append(f"resized to {resize_crop[0]} px")
    if run["temperature"]:
        parts.append(f"cosine head at T = {run['temperature']}")
    if run.get("head") == "probe":
        parts.append("linear probe")
    if run.get("precision") == "int8":
        parts.append("int8")
    if run["layers"]:
        parts.append(f"layers {' '.join(run['layers'])}")
    if any(settings.get("bank", default_bank) == "augmented" for settings in method.settings):
        parts.append("augmented bank")
    if method.base in REPLACED:
        parts.append("openood-replicas' implementation")
    return "; ".join(filter(None, parts))
