"""Distribution of batches among the processes of `torchrun`."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import batched
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..device import copy_to_device
from ..errors import UserError

# Whether the group that this module created is between jobs, when one rank may work by itself.
_IS_GROUP_IDLE = ContextVar("is_group_idle", default=False)


def get_rank_and_world_size() -> tuple[int, int]:
    """Return (rank, world size), or (0, 1) outside a process group."""
    if not (dist.is_available() and dist.is_initialized()) or _IS_GROUP_IDLE.get():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def is_main_process() -> bool:
    """Return whether this process has rank 0, or runs without `torchrun`."""
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def join_process_group() -> Iterator[None]:
    """Share the block's work among the processes of `torchrun`, if there are several.

    The group lasts until the process exits, since a second rendezvous on one store can deadlock.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        atexit.register(_close_process_group)
        _IS_GROUP_IDLE.set(True)
    with _IS_GROUP_IDLE.set(False):
        yield


def _close_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def map_distributed[Item](
    process_shard: Callable[[Sequence[Item]], Iterable[list[Tensor]]],
    items: Sequence[Item],
    max_shard_size: int,
    device: torch.device,
) -> Iterator[list[Tensor]]:
    """Yield the tensors of every item on every rank, in order.

    Each rank calls `process_shard` on its share of `items`. There is one gather for up to
    `max_shard_size` items on each rank. A `UserError` on one rank is raised on all.
    """
    rank, world_size = get_rank_and_world_size()
    if world_size == 1:
        yield from process_shard(items)
        return
    for group in batched(items, world_size * max_shard_size, strict=False):
        local_results: Any
        try:
            results = list(process_shard(group[rank::world_size]))
            local_results = [[(t.cpu(), t.is_cpu) for t in tensors] for tensors in results]
        except UserError as error:  # all ranks must stop, or fall back to fp32, together
            local_results = error
        shards: list[Any] = [None] * world_size
        dist.all_gather_object(shards, local_results)
        for shard in shards:
            if isinstance(shard, UserError):
                raise shard
        for index in range(len(group)):
            pairs = shards[index % world_size][index // world_size]
            yield [tensor if is_cpu else copy_to_device(tensor, device) for tensor, is_cpu in pairs]
