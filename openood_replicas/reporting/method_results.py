"""The rows and settings of each method in a report, and lookup of methods by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from ..detectors.base import DETECTORS
from ..detectors.fusion import DEFAULT_TERMS
from ..errors import UserError, validate_choices
from ..names import DEFAULT_REPLICAS, Variant, get_file_stem, get_variant_suffix, is_import_path
from .rows import GAIN, GROUPS, OVER_PLAIN, Resamples, Row
from .tables import format_metric
from .titles import add_replica_count, get_method_title

Provenance = dict[str, Any]
Settings = dict[str, Any]  # one method on one checkpoint: `provenance["runs"][i]["results"][j]`
# A built-in detector with these values is the method as documented, so text omits them.
_IMPLICIT_VALUES = {"search": "torch", "alpha": 1, "select_layers": False, "terms": DEFAULT_TERMS}
_VARIANT_FORMATS = {"seed": "seed {}", "bank": "{} bank"}


@dataclass(eq=False)
class MethodResult:
    """One detector at one replica count and variant, over all checkpoints of a report."""

    base: str
    replicas: int
    index: int = 0  # among the methods of its report
    rows: dict[str, Row] = field(default_factory=dict)  # by OOD set, "nearood" and "farood"
    plain: MethodResult | None = None  # the same detector without replicas
    report_name: str = ""
    provenance: Provenance = field(default_factory=dict)
    resamples: Resamples | None = None
    details: dict[str, np.ndarray] = field(default_factory=dict)
    is_ambiguous: bool = False  # another report has a method with the same `stem`
    variant: Variant = field(default_factory=dict)
    label: str = ""  # replaces the title
    position: int | None = None  # among the rows that the user selected, over all reports
    cost: dict[str, float] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        if not self.replicas:
            return self.base
        count = "" if self.replicas == DEFAULT_REPLICAS else f"_n{self.replicas}"
        return f"replica_{self.base}{count}{get_variant_suffix(self.variant)}"

    @property
    def file_stem(self) -> str:
        return get_file_stem(self.base, self.replicas) + get_variant_suffix(self.variant)

    @property
    def name(self) -> str:
        return f"{self.stem}@{self.report_name}" if self.is_ambiguous else self.stem

    @property
    def detector_title(self) -> str:
        """The title without replicas."""
        return (self.plain or self).label or get_method_title(self.base)

    @property
    def variant_title(self) -> str:
        """The end of the title, such as " (mean, flip)", or ""."""
        labels = (_VARIANT_FORMATS.get(key, "{}").format(x) for key, x in self.variant.items())
        return f" ({', '.join(labels)})" if self.variant else ""

    @property
    def title(self) -> str:
        title = add_replica_count(self.detector_title, self.replicas) + self.variant_title
        title = self.label or title
        return f"{title} ({self.report_name})" if self.is_ambiguous else title

    @property
    def groups(self) -> list[str]:
        return [group for group in GROUPS if group in self.rows]

    @property
    def settings(self) -> list[Settings]:
        """The settings on each checkpoint."""
        return [run["results"][self.index] for run in self.provenance["runs"]]

    @property
    def marker(self) -> str:
        """A dagger if the plain row differs from this one in more than replicas."""
        return "†" if OVER_PLAIN in self.rows[self.groups[0]] else ""

    def format_hyperparameters(self) -> str:
        """Return the hyperparameters that a reader needs."""
        return _join_distinct(format_values(get_hyperparameters(s)) for s in self.settings)

    def format_settings(self, include_bank: bool = True) -> str:
        """Return the replica settings, the bank and the hyperparameters."""
        text = _join_distinct(_format_settings(s, include_bank) for s in self.settings)
        return f"{text}, seed {self.variant['seed']}" if "seed" in self.variant else text

    def describe_search(self) -> str:
        """Return the recipes that the validation sets selected among, and the winner, or ""."""
        outcomes = []
        for settings in self.settings:
            if len(aurocs := get_recipe_aurocs(settings)) > 1:
                listed = ", ".join(f"{name} {auroc:.2f}" for name, auroc in aurocs.items())
                outcomes.append(f"{_get_recipe_name(settings)} (validation AUROC: {listed})")
        if not outcomes:
            return ""
        scope = " on each checkpoint" if len(outcomes) > 1 else ""
        return f"searched the recipes{scope} and selected {'; '.join(outcomes)}."

    def describe_mismatch(self) -> str:
        """Return how this method differs from the plain row apart from replicas, or ""."""
        if not (self.marker and self.plain):
            return ""
        differences = []
        values, plain_values = self.format_hyperparameters(), self.plain.format_hyperparameters()
        if values != plain_values:
            differences.append(
                f"{values or 'default hyperparameters'} instead of "
                f"{plain_values or 'the default hyperparameters'}"
            )
        is_augmented = any(settings.get("bank") == "augmented" for settings in self.settings)
        if is_augmented and self.provenance["bank"] != "augmented":
            differences.append("an augmented bank")
        reason = ", and ".join(differences) or "a different fit"
        text = f"{self.title} differs from {self.plain.title} in more than replicas: {reason}."
        if GAIN not in self.rows[self.groups[0]]:
            return f"{text} Its results file has no gain of replicas alone; run eval again."
        gains = (
            f"{format_metric(self.rows[g], GAIN)} {g.removesuffix('ood')}" for g in self.groups
        )
        return f"{text} At the same fit and hyperparameters, replicas gain {' and '.join(gains)}."


def list_method_results(rows: Sequence[Row], **report_fields: Any) -> list[MethodResult]:
    """Group `rows` by method. `report_fields` are the fields that all the methods share."""
    methods: list[MethodResult] = []
    groups = groupby(rows, lambda row: (get_base(row), row["replicas"], row.get("grid", {})))
    for (base, replicas, variant), group in groups:
        plain = next((m for m in methods if m.base == base and not m.replicas), None)
        by_dataset = {row["dataset"]: row for row in group}
        method = MethodResult(base, replicas, len(methods), by_dataset, plain, **report_fields)
        method.variant = variant
        methods.append(method)
    titles = {method.base: method.detector_title for method in methods}
    for method in methods:  # `mine:KNN` keeps its module beside `knn`
        is_repeated = list(titles.values()).count(titles[method.base]) > 1
        if is_repeated and is_import_path(method.base) and not method.replicas:
            method.label = f"{titles[method.base]} ({method.base.partition(':')[0]})"
    return methods


def list_mismatch_notes(methods: Iterable[MethodResult]) -> list[str]:
    """Return the footnote of each of `methods` that has a marker."""
    return [f"† {method.describe_mismatch()}" for method in methods if method.marker]


def deduplicate_methods(methods: Sequence[MethodResult]) -> list[MethodResult]:
    """Keep the first of the methods that have the same name and the same metrics."""
    distinct: dict[object, MethodResult] = {}
    for method in methods:
        metrics = ((row["AUROC"], row["FPR@95"]) for row in method.rows.values())
        distinct.setdefault((method.stem, *metrics), method)
    return list(distinct.values())


def mark_ambiguous_names(methods: Iterable[MethodResult]) -> list[MethodResult]:
    """Return copies of `methods` whose names include the report's name where a stem repeats."""
    methods = list(methods)
    stems = [method.stem for method in methods]
    return [replace(method, is_ambiguous=stems.count(method.stem) > 1) for method in methods]


def find_methods(methods: Sequence[MethodResult], name: str) -> list[MethodResult]:
    """Look up `knn`, `replica_knn` or `replica_knn_n32`, with an optional variant and `@FILE`."""

    def list_aliases(method: MethodResult) -> list[str]:
        prefixed = f"replica_{method.base}"
        stems = [prefixed, f"{prefixed}_n{method.replicas}"] if method.replicas else [method.base]
        stems += [stem + get_variant_suffix(method.variant) for stem in stems]
        suffixes = ("", f"@{method.report_name}", f"@{method.report_name}.json")
        return [stem + suffix for stem in stems for suffix in suffixes]

    matches = [method for method in methods if name in list_aliases(method)]
    if not matches:
        validate_choices("method", [name], [method.name for method in methods])
    # Among several replica counts, `replica_knn` means the default count.
    exact_matches = [method for method in matches if method.stem == name.partition("@")[0]]
    return exact_matches or matches


def find_method(methods: Sequence[MethodResult], name: str) -> MethodResult:
    """Return the only method that `name` stands for."""
    matches = deduplicate_methods(find_methods(methods, name))
    if len(matches) > 1:
        names = " or ".join(method.name for method in matches)
        raise UserError(f"The method name {name} is ambiguous. Specify {names}.")
    return matches[0]


def describe_image_mismatch(first: MethodResult, second: MethodResult) -> str | None:
    """Return how the test images of two methods differ, or None if they are identical."""
    if first.provenance is second.provenance:
        return None
    hashes = []
    for method in (first, second):
        sets = method.provenance["sets"]
        names = [name for name in sets if name.startswith(("test", "csid/", "near/", "far/"))]
        if not all("sha256" in sets[name] for name in names):
            return f"{method.report_name} holds no hashes of its images"
        hashes.append({name: sets[name]["sha256"] for name in names})
    if list(hashes[0]) != list(hashes[1]):
        return (
            f"{first.report_name} has the sets {', '.join(hashes[0])}, "
            f"and {second.report_name} has {', '.join(hashes[1])}"
        )
    for name, digest in hashes[0].items():
        if digest != hashes[1][name]:
            return f"{first.report_name} and {second.report_name} have different images in {name}"
    return None


def get_base(row: Row | Settings) -> str:
    """Return the detector name of a row or of a method's settings."""
    name = row["postprocessor"]
    return name.removeprefix("replica_") if row["replicas"] else name


def get_hyperparameters(settings: Settings) -> Any:
    """Return a dict without the implicit values, or the unnamed values of an OpenOOD method."""
    values = settings.get("hyperparameters") or {}
    if get_base(settings) not in DETECTORS or not isinstance(values, dict):
        return values
    return {key: v for key, v in values.items() if (key, v) not in _IMPLICIT_VALUES.items()}


def get_recipe_aurocs(settings: Settings) -> dict[str, float]:
    """Return the best validation AUROC of each recipe in the sweep of `settings`, by name."""
    aurocs: dict[str, float] = {}
    for candidate in (candidate for candidate in settings["sweep"] if "recipe" in candidate):
        name = _get_recipe_name(candidate)
        aurocs[name] = max(aurocs.get(name, 0), candidate["val_AUROC"])
    return aurocs


def _get_recipe_name(settings: Settings) -> str:
    return settings["recipe"].get("name") or settings["recipe"]["transform"]


def format_values(values: Any) -> str:
    """Format hyperparameter `values` as "K = 5, alpha = 0.5"."""
    if not isinstance(values, dict):
        return f"hyperparameters {values}"
    parts = []
    for key, value in values.items():
        if key == "terms" and isinstance(value, list):
            parts.append(f"{len(value)} custom terms")
        elif key == "shrinkage":
            parts.append(f"covariance shrinkage = {value}")
        else:
            parts.append(f"{key} = {value}")
    return ", ".join(parts)


def _format_settings(settings: Settings, include_bank: bool) -> str:
    parts = []
    if count := settings["replicas"]:
        recipe = settings["recipe"].get("name", "your transform")
        reducer = "mean features" if settings["reduce"] == "features" else settings["reduce"]
        noun = "replicas" if count > 1 else "replica"
        parts.append(f"{reducer} of {count} {settings['sampling']} {recipe} {noun}")
    if include_bank and settings.get("bank") == "augmented":
        parts.append("augmented bank")
    if arch := settings.get("extra_backbone"):
        parts.append(f"plus the fusion score of the frozen {arch}")
    return ", ".join(filter(None, [*parts, format_values(get_hyperparameters(settings))]))


def _join_distinct(texts: Iterable[str]) -> str:
    """Join the distinct `texts`, since checkpoints can select different values."""
    return "; ".join(dict.fromkeys(filter(None, texts)))
