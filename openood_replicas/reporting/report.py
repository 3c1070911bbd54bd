"""The result of an evaluation, and its JSON format."""

import hashlib
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import safetensors.numpy

from ..config.yaml_files import ensure_list
from ..errors import UserError
from ..files import encode_json, write_output
from ..results import Result
from .leaderboard import compute_leaderboard_provenance
from .method_results import MethodResult, Provenance, list_method_results
from .rows import (
    GAIN,
    MATCHED_GAIN,
    OVER_PLAIN,
    Resamples,
    Row,
    compute_id_accuracy,
    compute_resamples,
    compute_rows,
)
from .text import format_report

# Version 1 has no `resamples`. In versions 1 and 2, `AUROC_gain` is over the plain row.
FORMAT_VERSION = 3
COST_LEGEND = (
    "The cost is for one image and this method alone, from the fastest of the first test batches. "
    "It excludes decoding, augmentation and the fit. The network has no time if its outputs were "
    "stored or cached. A detector that runs the network itself includes those passes in its time. "
    "Rows that share a fit are scaled from one measurement."
)


@dataclass(repr=False)
class Report:
    """The scores, metrics and provenance of an evaluation."""

    runs: list[list[Result]]  # per-image scores by checkpoint and method; empty after `load`
    provenance: Provenance
    details: dict[str, np.ndarray] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)  # the warnings logged during the run
    name: str = ""  # the stem of the results file
    labels: dict[int, str] = field(default_factory=dict)  # display names, by method index
    positions: dict[int, int] = field(default_factory=dict)  # of the selected methods, by index

    @cached_property
    def rows(self) -> list[Row]:
        """A dict of metrics for each method on each OOD set, and on near-OOD and far-OOD."""
        has_gains = any(result.replicas for result in self.runs[0])
        return compute_rows(self.runs, self.resamples if has_gains else None)

    @cached_property
    def resamples(self) -> Resamples | None:
        return compute_resamples(self.runs) if self.runs else None

    @cached_property
    def costs(self) -> list[dict[str, float]]:
        """Each method's `forward_passes`, `network_ms` and `detector_ms` for one image."""
        costs = []
        for results in zip(*self.runs, strict=True):
            keys = dict.fromkeys(key for result in results for key in result.cost)
            costs.append({k: fmean(r.cost[k] for r in results if k in r.cost) for k in keys})
        return costs

    @property
    def methods(self) -> list[MethodResult]:
        methods = list_method_results(
            self.rows,
            report_name=self.name,
            provenance=self.provenance,
            resamples=self.resamples,
            details=self.details,
        )
        for method in methods:
            method.label = self.labels.get(method.index, method.label)
            method.position = self.positions.get(method.index)
            method.cost = self.costs[method.index] if self.costs else {}
        return [methods[index] for index in self.positions] or methods

    @property
    def warnings(self) -> list[str]:
        stored = self.provenance.get("warnings", [])
        return list(dict.fromkeys([*stored, *self._iter_result_warnings(), *self.logged]))

    def text(self, per_set: bool = False, compare: str | Sequence[str] | None = None) -> str:
        """What `eval` prints: OpenOOD's table for one detector, or a summary of several.

        Args:
            per_set: Add OpenOOD's table for each method to the summary.
            compare: The names of two methods, for their difference in AUROC with a paired
                interval. One name alone is compared with the best of the other methods.
        """
        methods = list_method_results(self.rows, provenance=self.provenance)
        if compare or len(methods) > 1:  # A single method does not need the bootstrap.
            methods = self.methods
        notes = [
            textwrap.fill(f"{method.name} {search}", 100, break_on_hyphens=False)
            for method in methods
            if (search := method.describe_search())
        ]
        footer = "\n".join(dict.fromkeys([*notes, *self._iter_result_warnings()]))
        return f"{format_report(methods, per_set, ensure_list(compare))}\n\n{footer}".rstrip()

    def __repr__(self) -> str:
        return self.text()

    def save_json(self, path: str | Path) -> None:
        """Save the rows and their provenance for the `report` command.

        Args:
            path: The JSON file. Any details go in a `.details.safetensors` file beside it.
        """
        provenance = self.provenance | {"warnings": self.warnings}
        provenance |= compute_leaderboard_provenance(self.runs, self.provenance)
        content: dict[str, Any] = {"format_version": FORMAT_VERSION, "rows": self.rows}
        content["provenance"] = provenance
        if any(self.costs):  # not in `rows` or `provenance`, which a repeated run reproduces
            pairs = zip(list_method_results(self.rows), self.costs, strict=True)
            costs = {method.stem: cost for method, cost in pairs}
            content["cost"] = {"description": COST_LEGEND, "methods": costs}
        if self.resamples:
            content["resamples"] = self.resamples.to_json()
        if self.details:
            encoded = safetensors.numpy.save(
                {_replace_surrogates(k): np.ascontiguousarray(v) for k, v in self.details.items()}
            )
            write_output(get_details_path(Path(path)), encoded)
            content["details_sha256"] = hashlib.sha256(encoded).hexdigest()
        write_output(Path(path), encode_json(content))

    @classmethod
    def load(cls, path: Path) -> Report:
        """Read a results file of any version, with its details if they exist."""
        try:
            content = json.loads(path.read_bytes())
            content = json.loads(_replace_surrogates(json.dumps(content, ensure_ascii=False)))
            if content["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} is from a newer release. Upgrade the package.")
            report = cls([], content["provenance"], name=_replace_surrogates(path.stem))
            report.rows = content["rows"]
            if not (report.rows[0]["dataset"] and report.provenance["runs"]):
                raise ValueError
            if "cost" in content:
                costs = content["cost"]["methods"]
                report.costs = [costs.get(m.stem, {}) for m in list_method_results(report.rows)]
            if "resamples" in content:
                report.resamples = Resamples.from_json(content["resamples"])
            if content["format_version"] < 3:
                for rows in (report.rows, report.provenance.get("leaderboard", {}).get("rows", [])):
                    _migrate_gains(rows, report.provenance)
        except UserError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path} is not a file that `eval --json` wrote.") from error
        details_path = get_details_path(path)
        if "details_sha256" in content and details_path.exists():
            encoded = details_path.read_bytes()
            if hashlib.sha256(encoded).hexdigest() != content["details_sha256"]:
                raise UserError(f"{details_path} is not from the same run as {path.name}.")
            report.details = safetensors.numpy.load(encoded)
        return report

    def _iter_result_warnings(self) -> Iterator[str]:
        yield from (f"WARNING: {sentence}" for sentence in self.provenance["shared_images"])
        class_count = self.provenance["num_classes"]
        for run in self.runs:
            accuracy = compute_id_accuracy(run[0].sets["test"])
            if class_count > 1 and accuracy is not None:
                chance = 100 / class_count
                if accuracy < chance + (100 - chance) / 4:
                    yield (
                        f"WARNING: ID accuracy is {accuracy:.1f}%, near chance. Check the "
                        "normalization (--mean, --std), the checkpoint and the class order."
                    )
            for result in run:
                scores = result.sets["test"].conf
                if len(scores) > 1 and np.ptp(scores) == 0:
                    yield f"WARNING: {result.postprocessor} gives all ID images one score."
        for metadata in self.provenance["runs"]:
            if metadata["training_finished"] is False:
                yield f"WARNING: the training of {metadata['checkpoint']} is unfinished."
        sets = self.provenance["sets"]
        if unofficial := [name for name in sets if sets[name].get("official") is False]:
            yield f"Not official MedMNIST files (another md5): {', '.join(unofficial)}."


def get_details_path(path: Path) -> Path:
    """Return the path of the details of the results file `path`."""
    return path.with_suffix(".details.safetensors")


def _replace_surrogates(text: str) -> str:
    """Replace the non-UTF-8 bytes of file names with `?`, which pages and figures can render."""
    return text.encode(errors="replace").decode()


def _migrate_gains(rows: list[Row], provenance: Provenance) -> None:
    """Convert `rows` of version 1 or 2 in place. A row without a matched baseline has no gain."""
    for method in list_method_results(rows, provenance=provenance):
        if not method.plain:
            continue
        has_same_fit = all(_has_plain_bank(settings, provenance) for settings in method.settings)
        values = [settings.get("hyperparameters") for settings in method.settings]
        plain_values = [settings.get("hyperparameters") for settings in method.plain.settings]
        for row in method.rows.values():
            if has_same_fit and values == plain_values and MATCHED_GAIN not in row:
                continue
            for suffix in ("", "_interval"):
                row[OVER_PLAIN + suffix] = row.pop(GAIN + suffix)
                if has_same_fit and MATCHED_GAIN in row:
                    row[GAIN + suffix] = row[MATCHED_GAIN + suffix]
                else:  # The old matched baseline, if any, was fitted on the plain row's bank.
                    row.pop(MATCHED_GAIN + suffix, None)


def _has_plain_bank(settings: dict[str, Any], provenance: Provenance) -> bool:
    """Return whether a replica result was fitted on the same images as its plain row."""
    if settings.get("bank", provenance["bank"]) != "augmented":
        return True
    recipes = {str(candidate.get("recipe")) for candidate in settings["sweep"]}
    return provenance["bank"] == "augmented" and len(recipes) < 2
