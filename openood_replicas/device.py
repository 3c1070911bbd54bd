"""Device selection, precision, batch sizes, and copies that do not block the host."""

import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from .errors import UserError, validate_choices

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    """Return the device `name`, or by default the fastest available one."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    name = name or next(filter(is_available.get, is_available), "cpu")
    device_type, _, index = name.partition(":")
    validate_choices("device", [device_type], ["cpu", *is_available])
    if not is_available.get(device_type, True):
        raise UserError(f"PyTorch finds no {device_type} device here. Use --device cpu.")
    if device_type != "cuda":
        return torch.device(device_type)
    index = index or os.environ.get("LOCAL_RANK", "0")
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise UserError(f"There is no GPU {index}. PyTorch finds {torch.cuda.device_count()}.")
    torch.cuda.set_device(int(index))
    return torch.device(device_type, int(index))


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. Unlike `tensor.to`, it does not wait for a CUDA device."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return a shared float32 tensor of `values`, which is copied to `device` once."""
    return copy_to_device(torch.tensor(values, dtype=torch.float32), device)


def get_fastest_precision(device: torch.device) -> str:
    """Return the low precision that the hardware computes in natively, or fp32."""
    if device.type == "cpu":
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return "bf16" if native else "fp32"
    # As fast as bf16 on a GPU, with three more bits.
    has_fp16 = device.type == "mps" or torch.cuda.get_device_capability(device)[0] >= 7
    return "fp16" if has_fp16 else "fp32"


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the autocast context of `precision`, which is disabled for fp32."""
    is_low = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if is_low else None, enabled=is_low)


def set_cudnn_flags(
    device: torch.device, benchmark: bool = False, deterministic: bool = False
) -> ExitStack:
    """Set cuDNN's flags, and disable TF32, which rounds fp32 to ten bits. Exiting undoes it."""
    undo = ExitStack()

    def set_flag(owner: object, name: str, value: object) -> None:
        if (previous := getattr(owner, name)) != value:
            undo.callback(setattr, owner, name, previous)
            setattr(owner, name, value)

    if device.type == "cuda":
        cudnn: Any = torch.backends.cudnn
        matmul = torch.backends.cuda.matmul
        set_flag(cudnn, "benchmark", benchmark)
        set_flag(cudnn, "deterministic", deterministic)
        # The legacy flags must agree with `fp32_precision`. Reading one raises if they do not.
        for owner in (cudnn, matmul):
            with suppress(RuntimeError):
                set_flag(owner, "allow_tf32", False)
        for owner in (cudnn.conv, cudnn.rnn, matmul):
            if owner.fp32_precision == "tf32":
                set_flag(owner, "fp32_precision", "ieee")
    return undo


def get_default_batch_size(
    device: torch.device, height: int, width: int, low_precision_weight_count: int = 0
) -> int:
    """Return the batch size of a forward pass. On a CPU, its activations fit in the cache.

    Each call also reorders the weights. In low precision that cost needs a larger batch.
    """
    area = height * width
    if device.type == "cpu":
        cached_size = min(64, max(16 * 32 * 32, low_precision_weight_count // 170) // area)
        min_size = min(8 if low_precision_weight_count else 4, 8 * 224 * 224 // area)
        return max(1, cached_size, min_size)
    return max(1, min(2048, 256 * 224 * 224 // area))


def get_loader_worker_count(device: torch.device) -> int:
    """Return `num_workers` for a `DataLoader` of OpenOOD's batches.

    On a CPU, workers would take cores from the network. Outside Linux they would be spawned,
    which runs a script without a `__main__` guard again.
    """
    if device.type == "cpu" or sys.platform != "linux":
        return 0
    return min(os.process_cpu_count() or 1, 8)


MAX_CPU_WORKERS = 4  # more would contend for the GIL


@cache
def _get_executors(thread_count: int, process_id: int) -> list[ThreadPoolExecutor]:
    """Return single-thread executors. `process_id` is a cache key: threads do not survive fork."""
    executors = [ThreadPoolExecutor(1) for _ in range(min(thread_count, MAX_CPU_WORKERS))]
    for executor in executors:
        executor.submit(torch.get_num_threads).result()  # or its first use would undo the next line
        executor.submit(torch.set_num_threads, thread_count // len(executors)).result()
    torch.set_num_threads(thread_count)  # the default for new threads is the last value set
    return executors


def map_in_threads[Value](
    function: Callable[[Tensor, int], Value], rows: Tensor, batch_size: int
) -> list[Value]:
    """Return `function(batch, worker_index)` for each batch. A worker runs one at a time."""
    if rows.device.type != "cpu" or len(rows) <= batch_size:
        return [function(batch, 0) for batch in rows.split(batch_size)]
    executors = _get_executors(torch.get_num_threads(), os.getpid())
    round_count = math.ceil(len(rows) / batch_size / len(executors))
    batches = rows.tensor_split(min(len(rows), round_count * len(executors)))  # equal loads
    futures = []
    for index, batch in enumerate(batches):
        worker_index = index % len(executors)
        futures.append(executors[worker_index].submit(function, batch, worker_index))
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


class BackgroundWriter:
    """A context manager that passes host copies of tensors to functions, in one other thread."""

    _MAX_PENDING_COUNT = 32

    def __init__(self) -> None:
        self._executor, self._futures = ThreadPoolExecutor(1), list[Future[None]]()
        self._free_slots = threading.Semaphore(self._MAX_PENDING_COUNT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown()
        for future in self._futures:
            future.result()

    def submit_write(
        self, write: Callable[[list[Tensor]], None], tensors: Sequence[Tensor]
    ) -> None:
        """Queue `write(copies)` without waiting for the device. `tensors` may change afterwards."""
        self._free_slots.acquire()
        is_cuda = tensors[0].is_cuda
        copies = [tensor.to("cpu", copy=True, non_blocking=is_cuda) for tensor in tensors]
        event = torch.cuda.current_stream(tensors[0].device).record_event() if is_cuda else None

        def wait_and_write() -> None:
            try:
                if event:
                    event.synchronize()
                write(copies)
            finally:
                self._free_slots.release()

        self._futures.append(self._executor.submit(wait_and_write))
