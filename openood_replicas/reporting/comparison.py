"""Tables of paired AUROC differences between methods."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import UserError
from ..names import Variant, is_import_path
from .method_results import MethodResult, describe_image_mismatch, find_method
from .metrics import Gain, compute_paired_difference
from .tables import Table, format_difference
from .titles import get_set_title

NO_RESAMPLES = (
    "was written by release 0.1.0, which kept no bootstrap resamples and no hashes of the images. "
    "To compare two of its methods with an interval, run `eval --json` again."
)
_BEST_BASELINE = "The baseline is the best on these test sets, a choice that favors the baseline."
_Pair = tuple[MethodResult, MethodResult, str]  # method, baseline, data set


class Comparison(NamedTuple):
    """Formatted differences, and a caption that says how the methods were selected."""

    table: Table
    caption: str


def compute_method_difference(method: MethodResult, baseline: MethodResult, dataset: str) -> Gain:
    """Return the AUROC of `method` minus that of `baseline` on `dataset`."""
    if not method.resamples or not baseline.resamples:
        raise UserError(f"{(baseline if method.resamples else method).report_name} {NO_RESAMPLES}")
    if reason := describe_image_mismatch(method, baseline):
        raise UserError(f"A paired interval needs the same test images, but {reason}.")
    if method.resamples.draws != baseline.resamples.draws:
        raise UserError(
            f"{method.report_name} and {baseline.report_name} drew different resamples. "
            "Run `eval --json` for both with the same version of torch."
        )
    return compute_paired_difference(
        method.resamples.get_estimate(method.index, method.rows[dataset]),
        baseline.resamples.get_estimate(baseline.index, baseline.rows[dataset]),
    )


def select_best_method(methods: Sequence[MethodResult], dataset: str) -> MethodResult:
    """Return the method with the highest AUROC on `dataset`."""
    return max(methods, key=lambda method: method.rows[dataset]["AUROC"])


def validate_compare_names(names: Sequence[str], keys: Sequence[tuple[str, int, Variant]]) -> None:
    """Validate `--compare` before a run whose results have these `keys`."""
    _resolve_names([MethodResult(base, count, variant=x) for base, count, x in keys], names)


def describe_leads(methods: Sequence[MethodResult]) -> list[str]:
    """Say for each group whether the lead of the best method over the runner-up exceeds noise."""
    if len(methods) < 2 or not methods[0].resamples:
        return []
    sentences = []
    for group in methods[0].groups:
        best = select_best_method(methods, group)
        runner_up = select_best_method([method for method in methods if method is not best], group)
        lead = compute_method_difference(best, runner_up, group)
        if not lead.gain:
            sentences.append(f"{get_set_title(group)}: {best.title} ties with {runner_up.title}.")
            continue
        verdict = "beyond" if lead.low > 0 else "within"
        sentence = (
            f"{get_set_title(group)}: {best.title} leads the runner-up, {runner_up.title}, by "
            f"{format_difference(*lead)} AUROC points, which is {verdict} the test images' noise."
        )
        aurocs = [m.rows[group].get("AUROC_per_checkpoint", []) for m in (best, runner_up)]
        if wins := [first > second for first, second in zip(*aurocs, strict=True)]:
            sentence += f" It leads on {sum(wins)} of {len(wins)} checkpoints."
        sentences.append(sentence)
    return sentences


def compare_methods(methods: Sequence[MethodResult], names: Sequence[str]) -> Comparison:
    """Compare two named methods on every set, or one with its best baseline on each group."""
    method, baselines = _resolve_names(methods, names)
    for baseline in baselines:  # Selecting the best requires that all can be paired.
        compute_method_difference(method, baseline, method.groups[0])
    if len(baselines) > 1:
        return _compare_with_best([method], baselines)
    return _create_comparison([(method, baselines[0], dataset) for dataset in method.rows])


def create_default_comparison(methods: Sequence[MethodResult]) -> Comparison | None:
    """Return the comparison to show for a report of several detectors without `--compare`.

    In order of precedence: the variants of a grid against the first, custom methods against the
    best other one, the best method with replicas against the best without, or the best method
    against the second best.
    """
    first_variants: dict[tuple[str, int], MethodResult] = {}
    pairs: list[_Pair] = []
    for method in methods:
        first = first_variants.setdefault((method.base, method.replicas), method)
        if first is not method:
            pairs += [(method, first, group) for group in method.groups]
    if pairs:
        return _create_comparison(pairs, "Each combination of the grid is against the first.")
    if len({method.base for method in methods}) < 2 or not methods[0].resamples:
        return None
    custom = [method for method in methods if is_import_path(method.base)]
    if 0 < len(custom) < len(methods):
        return _compare_with_best(custom, [method for method in methods if method not in custom])
    replicated = [method for method in methods if method.replicas]
    if len(replicated) == len(methods):  # `report --rows` can omit the plain rows
        replicated = []
    for group in methods[0].groups:
        best = select_best_method(replicated or methods, group)
        baselines = [method for method in methods if method not in (best, *replicated)]
        pairs.append((best, select_best_method(baselines, group), group))
    subject = "with replicas against the best without" if replicated else "against the second best"
    caption = (
        f"This is the best method {subject}. Selection on test data favors the selected method, "
        "so name a pair with --compare before you make a claim."
    )
    return _create_comparison(pairs, caption)


def _resolve_names(
    methods: Sequence[MethodResult], names: Sequence[str]
) -> tuple[MethodResult, list[MethodResult]]:
    """Return the first named method and its candidate baselines."""
    if len(names) > 2:
        raise UserError(f"--compare takes one or two methods, got {len(names)}.")
    method, *baselines = (find_method(methods, name) for name in names)
    if method in baselines:
        raise UserError(f"--compare names {method.name} twice. Expected two different methods.")
    # The method's own replica variants are excluded, and so is every variant of a custom method.
    variants = [m for m in methods if (m.report_name, m.base) == (method.report_name, method.base)]
    excluded = [method, *(m for m in variants if m.replicas or is_import_path(m.base))]
    baselines = baselines or [other for other in methods if other not in excluded]
    if not baselines:
        raise UserError(f"--compare found no baseline for {method.name}. Add another method.")
    return method, baselines


def _compare_with_best(
    methods: Sequence[MethodResult], baselines: Sequence[MethodResult]
) -> Comparison:
    pairs = [(m, select_best_method(baselines, g), g) for m in methods for g in m.groups]
    return _create_comparison(pairs, _BEST_BASELINE)


def _create_comparison(pairs: Sequence[_Pair], caption: str = "") -> Comparison:
    table, sentences = (
        [],
        [caption, "Each interval is a 95% paired bootstrap over the test images."],
    )
    for method, baseline, dataset in pairs:
        difference = format_difference(*compute_method_difference(method, baseline, dataset))
        cells = {"Set": dataset, "AUROC difference": difference}
        table.append(cells | {"Method": method.name, "Against": baseline.name})
        if method.base == baseline.base:
            sentences += [method.describe_mismatch(), baseline.describe_mismatch()]
    return Comparison(table, " ".join(dict.fromkeys(filter(None, sentences))))
