"""Copying of networks whose hooks or non-leaf tensors `deepcopy` does not handle."""

import copy
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def list_hooks(network: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward hooks and forward pre-hooks of all modules of `network`."""
    tables = (t for m in network.modules() for t in (m._forward_pre_hooks, m._forward_hooks))
    return [hook for table in tables for hook in table.values()]


def copy_for_inference[Module: nn.Module](
    network: Module, memo: dict[int, Any] | None = None
) -> Module:
    """Return a deep copy of `network` in eval mode. `memo` is passed to `deepcopy`."""
    memo = {} if memo is None else memo
    for module in network.modules():
        for value in tree_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:  # weight_norm stores one
                memo[id(value)] = value.detach()
    copied = copy.deepcopy(network, memo)
    for module in copied.modules():
        tables: list[dict[Any, Any]] = [module._forward_pre_hooks, module._forward_hooks]
        for table in (*tables, vars(module)):
            table.update({key: _replace_closure_cells(value, memo) for key, value in table.items()})
    copied.eval()  # an override of `train` may return nothing
    return copied


def _replace_closure_cells(value: Any, memo: dict[int, Any]) -> Any:
    """Return `value`, with its closure variables replaced by their copies in `memo`."""
    closure = (value.__closure__ or ()) if isinstance(value, FunctionType) else ()
    if not any(id(cell.cell_contents) in memo for cell in closure):
        return value
    cells = tuple(
        CellType(memo.get(id(cell.cell_contents), cell.cell_contents)) for cell in closure
    )
    rebound = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    rebound.__kwdefaults__ = value.__kwdefaults__
    return rebound
