"""A check, before the fit, that the banks fit in memory and the features fit in the cache."""

import os
import sys
from collections.abc import Callable, Sequence

import torch

from ..detectors.neighbors import BankDetector
from ..errors import UserError
from .cache import get_cache_limit_bytes
from .distributed import is_main_process
from .image_source import ImageSource
from .selection import Method
from .views import DataSources, get_test_set_names


def get_device_memory(device: torch.device) -> float:
    """Return the total memory of `device` in bytes, or infinity if it is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # Windows
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_resources(
    methods: Sequence[Method], get_datasets: Callable[[str], DataSources], precision: str
) -> None:
    """Raise if the banks exceed the device's memory, and say if the outputs exceed the cache."""
    sets = get_datasets("fp32")
    source = next(iter(sets.values()), None)
    if not isinstance(source, ImageSource):
        return
    context, info = source.context, source.context.model.info
    feature_size, bank_row_count, train_row_count = info.feature_size or 0, 0, 0
    for method in (method for method in methods if method.detector.needs_training_set):
        row_count = len(method.detector.select_train_rows(len(sets.get("train", ()))))
        row_count *= len({spec.bank_sampler for spec in method.specs})
        train_row_count = max(train_row_count, row_count)
        bank_row_count += row_count if isinstance(method.detector, BankDetector) else 0
    bank_bytes, memory_bytes = 4 * feature_size * bank_row_count, get_device_memory(context.device)
    if bank_bytes > memory_bytes:
        raise UserError(
            f"The banks of training features need {bank_bytes / 1e9:.1f} GB, and {context.device} "
            f"has {memory_bytes / 1e9:.1f} GB.\nRun one such detector at a time, or keep a "
            "fraction of the bank, as with --set knn.alpha=0.1."
        )
    specs = (spec.deduplicate_replicas() for method in methods for spec in method.specs)
    view_count = 1 + max((spec.count for spec in specs), default=0)
    test_row_count = view_count * sum(len(sets[name]) for name in get_test_set_names(sets))
    row_bytes = 4 * info.class_count + (4 if precision == "fp32" else 2) * feature_size
    cache_bytes, limit_bytes = (
        row_bytes * (train_row_count + test_row_count),
        get_cache_limit_bytes(),
    )
    is_cached = context.persistent_cache and context.model.code
    if is_cached and 0 < limit_bytes < cache_bytes and is_main_process():
        print(  # not a warning, which the report would keep
            f"The outputs take at least {cache_bytes / 1e9:.1f} GB, and the cache keeps only the "
            f"first {limit_bytes / 1e9:g} GB (OPENOOD_REPLICAS_CACHE_GB).",
            file=sys.stderr,
        )
