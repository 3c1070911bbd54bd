"""The output files of `eval`: results, per-image scores, and the files of OpenOOD's eval_ood.py."""

import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..files import check_output_directory, check_outputs, format_csv, write_output
from ..names import get_variant_suffix
from ..results import Result
from .method_results import Provenance, list_method_results
from .report import Report, get_details_path
from .rows import Row, Runs
from .tables import OPENOOD_COLUMNS


@dataclass(frozen=True, kw_only=True)
class EvalOutputs:
    """The output flags of `eval`, and the options that determine OpenOOD's run directory."""

    json: Path | None = None
    details: bool = False
    scores: Path | None = None
    save_csv: bool = False
    save_score: bool = False
    features: str | Path | None = None
    root: str | Path | None = None
    checkpoint: str | Path | None = None
    arch: str | None = None

    @property
    def run_directory(self) -> Path:
        """`root`, or a directory that only this checkpoint or architecture uses."""
        if self.root:
            return Path(self.root)
        if not self.checkpoint:
            return Path("results", re.sub(r"\W", "_", self.arch or "demo"))
        path = Path(self.checkpoint)
        return path.parent if path.name == "best.ckpt" else path.with_name(f"{path.name}.results")


def check_eval_outputs(outputs: EvalOutputs) -> None:
    """Check that `outputs` can be written. Call it before the evaluation."""
    if outputs.details and not outputs.json:
        raise UserError("--details are saved beside the results, so add --json FILE.")
    details_path = get_details_path(outputs.json) if outputs.json and outputs.details else None
    check_outputs(outputs.json, details_path, outputs.scores)
    if outputs.save_csv or outputs.save_score:
        if outputs.features:
            raise UserError(
                "--save-csv and --save-score need a run directory, and --features has none. "
                "Use --json FILE or --scores FILE."
            )
        check_output_directory(outputs.run_directory)


def save_eval_outputs(report: Report, outputs: EvalOutputs) -> None:
    """Write `outputs`. Every result gets OpenOOD's files, including the computed baselines."""
    if outputs.json:
        report.save_json(outputs.json)
    if outputs.scores:
        write_output(outputs.scores, _encode_csv(_iter_score_rows(report.runs)))
    for index, result in enumerate(report.runs[0]):
        stem = result.file_stem
        settings = _get_method_settings(report.provenance, index)
        if outputs.save_csv:
            rows = list(list_method_results(report.rows)[index].rows.values())
            directory = outputs.run_directory / ("fsood" if report.provenance["fsood"] else "ood")
            write_output(directory / f"{stem}.csv", _encode_openood_csv(rows), settings=settings)
        if outputs.save_score:
            for run, metadata in zip(report.runs, report.provenance["runs"], strict=True):
                directory = outputs.run_directory
                if outputs.root and metadata["checkpoint"]:
                    directory = Path(metadata["checkpoint"]).parent
                content = _encode_openood_scores(run[index])
                write_output(directory / "scores" / f"{stem}.pkl", content, settings=settings)


def _get_method_settings(provenance: Provenance, index: int) -> Provenance:
    """Return the part of `provenance` that affects the scores of method `index`."""
    runs = [
        _drop_key(run, "sources") | {"results": [run["results"][index]]}
        for run in provenance["runs"]
    ]
    sets = {name: _drop_key(metadata, "skipped") for name, metadata in provenance["sets"].items()}
    return _drop_key(provenance, "leaderboard") | {"runs": runs, "sets": sets}


def _drop_key(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}


def _encode_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    return format_csv(rows).encode(errors="surrogateescape")


def _encode_openood_csv(rows: Sequence[Row]) -> bytes:
    table = [["", *OPENOOD_COLUMNS]]
    for row in rows:
        cells = [
            f"{row.get(k, np.nan):.2f} ± {row.get(f'{k}_std', 0):.2f}" for k in OPENOOD_COLUMNS
        ]
        table.append([row["dataset"], *cells])
    return _encode_csv(table)


def _encode_openood_scores(result: Result) -> bytes:
    groups: dict[str, dict[str, list[np.ndarray]]] = {"test": {}, "csid": {}, "near": {}, "far": {}}
    for key, (pred, conf, label) in result.sets.items():
        group, _, name = key.partition("/")
        groups[group][name] = [pred.astype(int), conf.astype(np.float32), label.astype(int)]
    test, csid = groups["test"][""], groups["csid"]
    scores = {
        "id": {"train": None, "val": None, "test": test},
        "csid": csid,
        "ood": {"val": None, "near": groups["near"], "far": groups["far"]},
        "id_preds": torch.tensor(test[0]),
        "id_labels": torch.tensor(test[2]),
        "csid_preds": {name: torch.tensor(arrays[0]) for name, arrays in csid.items()},
        "csid_labels": {name: torch.tensor(arrays[2]) for name, arrays in csid.items()},
    }
    return pickle.dumps(scores, pickle.HIGHEST_PROTOCOL)


def _iter_score_rows(runs: Runs) -> Iterator[Sequence[Any]]:
    """Yield the header, and then a row for each checkpoint and image."""
    for run_index, results in enumerate(runs):
        for set_index, name in enumerate(results[0].sets):
            columns = _get_score_columns(results, name, run_index if len(runs) > 1 else None)
            if run_index == set_index == 0:
                yield list(columns)
            yield from zip(*columns.values(), strict=True)


def _get_score_columns(
    results: Sequence[Result], set_name: str, checkpoint_index: int | None
) -> dict[str, list[Any]]:
    first = results[0]
    predictions, _, labels = (values.tolist() for values in first.sets[set_name])
    columns: dict[str, list[Any]] = {"path": first.paths[set_name], "set": [set_name] * len(labels)}
    columns |= {"label": labels, "prediction": predictions}
    if first.classes:
        class_names = dict(enumerate(first.classes))
        columns["label_name"] = [class_names.get(label, "") for label in labels]
        columns["prediction_name"] = [class_names.get(label, "") for label in predictions]
    if checkpoint_index is not None:
        columns["checkpoint"] = [checkpoint_index] * len(labels)
    name_counts = Counter(name for name, _ in {(r.postprocessor, r.replicas) for r in results})
    for result in results:
        suffix = f"_n{result.replicas}" if name_counts[result.postprocessor] > 1 else ""
        suffix += get_variant_suffix(result.variant)
        columns[result.postprocessor + suffix] = result.sets[set_name].conf.tolist()
    return columns
