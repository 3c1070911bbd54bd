"""The methods paragraph of a paper, with citations, generated from a report's provenance."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from ..detectors.base import DETECTORS
from .method_results import MethodResult, Settings, format_values, get_base, get_hyperparameters
from .metrics import RESAMPLE_COUNT
from .report import Report
from .tables import escape_latex
from .titles import (
    find_citation_key,
    format_count,
    get_method_title,
    get_network_title,
    get_set_title,
)

_CITATION = re.compile("\0(.*?)\0")  # the placeholder for a citation key
_REDUCERS = {
    "median": "the median of their scores",
    "mean": "the mean of their scores",
    "features": "the score of their averaged features and logits",
}
_PACKAGES = {"python": "Python", "torch": "PyTorch", "numpy": "NumPy", "pillow": "Pillow"}
_VERSION_1_TERMS = [{"score": name} for name in ("knn", "ebo", "cod")]  # 0.1.0 recorded no terms
_UNPUBLISHED_TERMS = {
    "alignment": "the cosine between the centered feature and the predicted class's weights",
    "nearness": "minus the log Mahalanobis distance from the unit feature to the nearest class, "
    "with a shrunk covariance",
}


class MethodsSection:
    """The paragraph for `report`, with its `citation_keys` and the titles that are `uncited`."""

    def __init__(self, report: Report, positive: str = "ood") -> None:
        self.provenance, self.methods = report.provenance, report.methods
        self.runs = self.provenance["runs"]
        self.uncited: list[str] = []
        sentences = chain(
            self._describe_data(),
            self._describe_detectors(),
            self._describe_replicas(),
            self._describe_hyperparameters(),
            self._describe_metrics(positive),
            self._describe_software(),
        )
        self._source = " ".join(sentences)
        self.citation_keys = list(dict.fromkeys(_CITATION.findall(self._source)))

    def to_text(self) -> str:
        return _CITATION.sub("", self._source)

    def to_latex(self) -> str:
        source = _CITATION.sub(r"~\\cite{\1}", escape_latex(self._source))
        return textwrap.fill(source, 100, break_long_words=False, break_on_hyphens=False) + "\n"

    def _add_citation(self, title: str, name: str = "") -> str:
        if key := find_citation_key(name or title):
            return f"{title}\0{key}\0"
        self.uncited.append(title)
        return title

    def _format_set(self, name: str) -> str:
        """Cite only a built-in benchmark's sets, since a user's set can have the same name."""
        if self.provenance["shipped_benchmark"] and self.provenance["benchmark"] != "demo":
            return self._add_citation(get_set_title(name))
        return get_set_title(name)

    def _format_group(self, group: str) -> str:
        return _join_words(
            f"{self._format_set(name)} ({format_count(metadata['images'], 'image')})"
            for name, metadata in self.provenance["sets"].items()
            if name.startswith(f"{group}/")
        )

    def _group_methods(self, describe: Callable[[Settings], str]) -> dict[str, str]:
        """Map each nonempty result of `describe` to the names of the methods that have it."""
        groups: dict[str, list[MethodResult]] = {}  # with one entry for each checkpoint
        for method in self.methods:
            for description in filter(None, map(describe, method.settings)):
                groups.setdefault(description, []).append(method)
        return {
            description: _join_words(self._get_shortest_name(method, group) for method in group)
            for description, group in groups.items()
        }

    def _get_shortest_name(self, method: MethodResult, group: list[MethodResult]) -> str:
        """Return the shortest name for the variants of `method`'s detector in `group`."""
        variants = [other for other in self.methods if other.base == method.base]
        missing = [variant for variant in variants if group.count(variant) < len(self.runs)]
        if not missing:
            return method.detector_title
        if method.replicas and not any(variant.replicas for variant in missing):
            return f"{method.detector_title} with replicas"
        name = method.title
        if len(variants) > 1 and not method.replicas:
            name += " without replicas"
        if method in missing:
            name += f" (on {group.count(method)} of {len(self.runs)} checkpoints)"
        return name

    def _describe_data(self) -> Iterator[str]:
        run, benchmark = self.runs[0], self._format_set(self.provenance["benchmark"])
        image_count = format_count(self.provenance["sets"]["test"]["images"], "test image")
        yield f"The in-distribution (ID) data is {benchmark} ({image_count})."
        if self.provenance["fsood"]:
            setting = self._add_citation("full-spectrum setting", "full-spectrum")
            yield f"In the {setting}, we also count {self._format_group('csid')} as ID."
        for group in ("near", "far"):
            if names := self._format_group(group):
                yield f"The {group}-OOD data is {names}."
        if network := get_network_title(run):
            yield f"The network is {network}."
        if run.get("head") == "probe":
            yield (
                "Logits come from a linear probe: a logistic regression on the frozen features of "
                f"{format_count(run['probe']['images'], 'clean ID training image')}."
            )
        if run.get("head") == "zero-shot":
            prompts = _join_words(f"'{prompt}'" for prompt in run["prompts"])
            yield f"Logits are zero-shot, from the class names in {prompts}."
        if run.get("validation_images_from_training_set"):
            yield "ID validation images were held out of the training set."
        if len(self.runs) > 1:
            yield f"We report the mean and standard deviation over {len(self.runs)} checkpoints."

    def _describe_detectors(self) -> Iterator[str]:
        bases = {method.base: method.detector_title for method in self.methods}
        titles = [self._add_citation(title, base) for base, title in bases.items()]
        yield f"We evaluate {_join_words(titles)}."
        for method in (method for method in self.methods if method.label and method.replicas):
            yield f"{method.label} is {method.detector_title} with replicas."
        if fusion := next((method for method in self.methods if method.base == "fusion"), None):
            terms = fusion.settings[0]["hyperparameters"].get("terms") or _VERSION_1_TERMS
            yield (
                f"Fusion is {' + '.join(self._format_term(**term) for term in terms)}, where z "
                "standardizes a score by its mean and standard deviation on ID validation images."
            )
            for name, definition in _UNPUBLISHED_TERMS.items():
                if any(term["score"] == name for term in terms):
                    yield f"{name.capitalize()} is {definition}."
        for arch, names in self._group_methods(lambda x: x.get("extra_backbone", "")).items():
            yield (
                f"For {names}, we add the fusion score of the frozen {arch}, which was trained on "
                "outside data."
            )
        for minimum, names in self._group_methods(_format_shrinkage).items():
            yield (
                f"For {names}, covariances are shrunk towards a multiple of the identity, by "
                f"{minimum} or by the oracle approximating shrinkage (OAS) estimate if larger."
            )
        if "train" in self.provenance["sets"]:
            yield from self._describe_banks()

    def _format_term(
        self, score: str, weight: float = 1, knee: float | None = None, **hyperparameters: Any
    ) -> str:
        name = score
        if score not in _UNPUBLISHED_TERMS:
            name = self._add_citation(get_method_title(score), score)
        term = f"z({_format_with_values(name, hyperparameters)})"
        if knee is not None:
            term = f"min(0, {term} + {knee:g})"
        return term if weight == 1 else f"{weight:g} {term}"

    def _describe_banks(self) -> Iterator[str]:
        if self.provenance["bank"] == "augmented":
            default, exception = "one augmented copy of each training image", "clean images"
            exception_bank = "clean"
        else:
            default, exception = "clean training images", "one augmented copy of each image"
            exception_bank = "augmented"
        yield f"Detectors that need training data are fitted on {default}."
        banks = self._group_methods(lambda settings: settings.get("bank", ""))
        if names := banks.get(exception_bank):
            sentence = f"For {names} we use {exception} instead"
            is_requested = any(m.variant.get("bank") == "augmented" for m in self.methods)
            if self.provenance["bank"] == "auto" and not is_requested:
                sentence += ", because replicas fell outside the fit on clean ones"
            yield f"{sentence}."

    def _describe_replicas(self) -> Iterator[str]:
        if not (counts := sorted({method.replicas for method in self.methods} - {0})):
            return
        noun = "copy" if counts == [1] else "copies"
        copies = f"{_join_words(map(str, counts), 'or')} augmented {noun}"
        copies = self._add_citation(copies, "Replicas")
        yield f"Methods with replicas score {copies} of each test image."
        for describe in (_describe_recipe, _describe_reducer):
            groups = self._group_methods(describe)
            for clause, names in groups.items():
                yield f"For {names}, the {clause}." if len(groups) > 1 else f"The {clause}."
        if any(run.get("recipe_is_guess") for run in self.runs):
            yield "The network's training augmentation is not on record, so the recipe is a guess."
        yield "The predicted class and the accuracy come from the clean image."
        yield "A gain is over the clean image at the same fit and hyperparameters."
        if names := _join_words(method.title for method in self.methods if method.marker):
            yield f"For {names}, that baseline is not the detector's row without replicas."

    def _describe_hyperparameters(self) -> Iterator[str]:
        for prefix, describe in (
            ("The AUROC on ID and OOD validation images chose", _describe_swept_values),
            ("Without a search, we set", _describe_fixed_values),
        ):
            if groups := self._group_methods(describe).items():
                yield f"{prefix} {'; '.join(f'{values} for {names}' for values, names in groups)}."

    def _describe_metrics(self, positive: str) -> Iterator[str]:
        yield (
            f"We compute AUROC as {self._add_citation('OpenOOD')} does, and FPR95 with "
            f"{positive.upper()} as the positive class. Near-OOD and far-OOD figures are "
            "unweighted means over their sets."
        )
        if any(method.resamples or method.replicas for method in self.methods):
            yield (
                f"Intervals are 95% paired bootstrap intervals from {RESAMPLE_COUNT:,} resamples "
                "of the test images, and do not cover the randomness of training."
            )

    def _describe_software(self) -> Iterator[str]:
        precision = _join_words(run["precision"] for run in self.runs)
        if precision == "int8":
            yield "The network was quantized to int8 after training, and ran in OpenVINO on a CPU."
        elif self.runs[0]["preprocessing"]:  # External features have none.
            device = "a CPU" if self.provenance["device"] == "cpu" else "a GPU"
            yield f"The network ran in {precision} on {device}."
        versions = self.provenance["versions"].items()
        yield f"We used {_join_words(f'{_PACKAGES.get(name, name)} {v}' for name, v in versions)}."


def _format_shrinkage(settings: Settings) -> str:
    values = get_hyperparameters(settings)
    is_builtin = get_base(settings) in DETECTORS and isinstance(values, dict)
    return str(values.get("shrinkage", "")) if is_builtin else ""


def _has_several_values(values: Iterable[Any]) -> bool:
    return len(set(map(str, values))) > 1


def _get_swept_values(settings: Settings) -> Any:
    """Return the selected value of each hyperparameter that had several candidates."""
    values = settings.get("hyperparameters") or {}
    candidates = [candidate.get("hyperparameters") for candidate in settings["sweep"]]
    if not all(isinstance(item, dict) for item in (values, *candidates)):  # unnamed values
        return values if _has_several_values(candidates) else {}
    return {k: v for k, v in values.items() if _has_several_values(c.get(k) for c in candidates)}


def _describe_swept_values(settings: Settings) -> str:
    parts = [format_values(_get_swept_values(settings))]
    if _has_several_values(candidate.get("recipe") for candidate in settings["sweep"]):
        parts.insert(0, "the recipe")
    return _join_words(filter(None, parts))


def _describe_fixed_values(settings: Settings) -> str:
    values, swept = get_hyperparameters(settings), _get_swept_values(settings)
    if not isinstance(values, dict):
        return "" if swept else format_values(values)
    described = {*swept, "shrinkage", "terms"} if get_base(settings) in DETECTORS else set(swept)
    return format_values({key: value for key, value in values.items() if key not in described})


def _describe_reducer(settings: Settings) -> str:
    return f"image gets {_REDUCERS[settings['reduce']]}" if settings["replicas"] else ""


def _describe_recipe(settings: Settings) -> str:
    if not settings["replicas"]:
        return ""
    if settings["sampling"] == "external":
        return "replicas came with the features"
    recipe = settings["recipe"]
    if "steps" in recipe:
        steps = (_format_with_values(*item) for step in recipe["steps"] for item in step.items())
        name = recipe["name"].partition("@")[0]  # The steps already show the `@` overrides.
        source = f"the augmentation recipe {name} ({'; '.join(steps) or 'no change'})"
    else:
        source = f"the transform {recipe['transform']}"
    sampling = f"{settings['sampling']} sampling and seed {settings['seed']}"
    return f"replicas are drawn from {source} with {sampling}"


def _format_with_values(name: str, values: dict[str, Any]) -> str:
    return f"{name} with {format_values(values)}" if values else name


def _join_words(words: Iterable[str], conjunction: str = "and") -> str:
    *initial, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(initial)} {conjunction} {last}" if initial else last
