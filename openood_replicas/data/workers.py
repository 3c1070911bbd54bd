"""Workers that read and decode images in parallel, ahead of their consumer."""

import gc
import mmap
import multiprocessing
import os
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Self

import numpy as np
import torch

from ..errors import UserError

BUFFER_BYTES = 64 << 20  # the largest output of one task; it holds an image of 4096 px
PREFETCH_DEPTH = 4  # batches
MIN_PROCESS_IMAGE_COUNT = 1000  # fewer images are decoded in about the time that forking takes
_MAX_DEFAULT_WORKER_COUNT = 32

Task = Callable[[np.ndarray], Any]  # fills a uint8 output array, and returns a small value


def get_start_method() -> str | None:
    """Return "fork" where it is safe, and otherwise None.

    The other start methods import `__main__` again, which runs a script that has no guard.
    """
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return "fork" if can_fork else None


def get_default_worker_count() -> int:
    """Return the number of cores for each process of this machine's job."""
    core_count = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(1, core_count), _MAX_DEFAULT_WORKER_COUNT)


class WorkerPool:
    """A context manager that runs tasks in threads, or in forked processes that share no GIL.

    Each process returns its output through anonymous shared memory, which needs no /dev/shm.
    `worker_count` defaults to the core count. With 0, tasks run in the calling thread.
    """

    def __init__(self, worker_count: int | None = None) -> None:
        self.worker_count = get_default_worker_count() if worker_count is None else worker_count
        self._threads = ThreadPoolExecutor(max(1, self.worker_count))
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._idle_workers = SimpleQueue[tuple[Connection, mmap.mmap]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.join()

    def scale_to(self, image_count: int) -> None:
        """Fork the processes, if `image_count` justifies it. Call it while no task is running."""
        if self._processes or image_count < MIN_PROCESS_IMAGE_COUNT or not get_start_method():
            return
        context = multiprocessing.get_context("fork")
        for _ in range(self.worker_count):
            connection, child_connection = context.Pipe()
            buffer = mmap.mmap(-1, BUFFER_BYTES)
            process = context.Process(
                target=_serve_tasks, args=(child_connection, connection, buffer), daemon=True
            )
            # Python warns of a fork beside threads. The child takes none of their locks.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()
            child_connection.close()
            self._processes.append(process)
            self._idle_workers.put((connection, buffer))

    def run_tasks(
        self, create_task: Callable[[slice], Task], output: np.ndarray, min_task_size: int = 1
    ) -> list[Any]:
        """Fill each slice of the rows of `output` by its task, and return the tasks' values."""
        task_size = max(min_task_size, -(-len(output) // max(1, self.worker_count)))
        task_size = min(task_size, BUFFER_BYTES // max(1, output[:1].nbytes))
        slices = [slice(start, start + task_size) for start in range(0, len(output), task_size)]

        def run_task(rows: slice) -> Any:
            if self._processes:
                return self._run_in_process(create_task(rows), output[rows])
            return create_task(rows)(output[rows])

        if len(slices) == 1 or not self.worker_count:
            return list(map(run_task, slices))
        return list(self._threads.map(run_task, slices))

    def _run_in_process(self, task: Task, output: np.ndarray) -> Any:
        connection, buffer = self._idle_workers.get()
        try:
            connection.send((task, output.shape))
            value = connection.recv()
            output[:] = np.ndarray(output.shape, np.uint8, buffer)
        except (EOFError, OSError) as error:
            raise UserError(
                "A decoding process exited unexpectedly, possibly out of memory. "
                "Use --num-workers 0 to decode in the main process."
            ) from error
        except BaseException:  # the reply is still pending, and would answer the next task
            connection.close()
            raise
        finally:
            self._idle_workers.put((connection, buffer))
        if isinstance(value, Exception):
            raise value
        return value


def _serve_tasks(connection: Connection, parent_connection: Connection, buffer: mmap.mmap) -> None:
    gc.freeze()  # collecting an inherited CUDA tensor would abort the process
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent_connection.close()  # so that `recv` fails when the parent exits
    with suppress(EOFError, OSError):
        while True:
            task, shape = connection.recv()
            try:
                value = task(np.ndarray(shape, np.uint8, buffer))
            except Exception as error:
                value = error
            connection.send(value)


def iter_prefetched[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], device: torch.device
) -> Generator[Value]:
    """Yield `function(item)` for each item in order, computed `PREFETCH_DEPTH` items ahead.

    `function` may allocate pinned memory for `device`.
    """

    def initialize_thread() -> None:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # or pinning memory creates a context on GPU 0

    remaining_items, futures = iter(items), deque[Future[Value]]()
    executor = ThreadPoolExecutor(PREFETCH_DEPTH, initializer=initialize_thread)
    try:
        futures += (executor.submit(function, x) for x in islice(remaining_items, PREFETCH_DEPTH))
        while futures:
            value = futures.popleft().result()
            futures += (executor.submit(function, item) for item in islice(remaining_items, 1))
            yield value
    finally:
        executor.shutdown(cancel_futures=True)
