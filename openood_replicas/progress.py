"""The progress display: a bar on a terminal, and periodic lines in a log file."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 30


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds a count of finished images, out of `total`.

    Under torchrun, only rank 0 writes to stderr.
    """
    is_main_process = int(os.environ.get("RANK", 0)) == 0
    start_time = log_time = time.monotonic()
    finished_count = 0

    def update_progress(count: int) -> None:
        nonlocal finished_count, log_time
        finished_count += count
        bar.update(count)
        now = time.monotonic()
        is_due = now - log_time >= LOG_INTERVAL_SECONDS and 0 < finished_count < total
        if is_due and bar.disable and is_main_process:
            log_time = now
            remaining_seconds = (now - start_time) * (total - finished_count) / finished_count
            print(
                f"{description}: {finished_count:,} of {total:,} images, "
                f"{tqdm.format_interval(remaining_seconds)} remaining",
                file=sys.stderr,
                flush=True,
            )

    disable = None if is_main_process else True  # None disables the bar unless stderr is a terminal
    with tqdm(desc=description, total=total, unit="img", leave=False, disable=disable) as bar:
        yield update_progress
