"""Search for the largest inner products with the rows of a bank, in torch or faiss."""

import math
import weakref
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import map_in_threads
from ..errors import UserError
from .base import sample_indices

_GROUP_SIZE = 16
_PROBED_CELL_FRACTION = 1 / 16
_MIN_ROWS_PER_CELL = 40  # faiss needs this many training rows for each centroid
_FAISS_GPU_MAX_K = 2048
_faiss_indexes: dict[tuple[int, bool], Any] = {}


def search_inner_products(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """Return the `k` largest inner products of `queries` (N, D) with `bank` (M, D), descending."""
    if torch.compiler.is_exporting():  # the blocks depend on the batch size and on the values
        return (queries @ bank.T).topk(k).values
    # Small blocks stay in a CPU's cache, and large ones saturate a GPU.
    query_block_size, bank_block_size = (256, 8192) if queries.is_cpu else (4096, 65_536)
    grouped_count = len(bank) - len(bank) % _GROUP_SIZE

    def search_block(query_block: Tensor, worker_index: int) -> Tensor:
        largest = F.pad(query_block @ bank[grouped_count:].T, (0, k), value=-torch.inf)
        largest = largest.topk(k, sorted=False).values
        for start in range(0, grouped_count, bank_block_size):
            bank_block = bank[start : min(start + bank_block_size, grouped_count)]
            products = _compute_products(bank_block.unflatten(0, (_GROUP_SIZE, -1)), query_block)
            largest = _merge_largest(largest, products)
        return largest.sort(descending=True).values

    return torch.cat(map_in_threads(search_block, queries, query_block_size))


def _compute_products(rows: Tensor, queries: Tensor) -> Tensor:
    """Return `rows @ queries.T`. A 1x1 convolution uses oneDNN, which beats MKL on AMD CPUs."""
    if not rows.is_cpu or len(queries) < 64:
        return rows @ queries.T
    return F.conv2d(rows[:, None].permute(0, 3, 1, 2), queries[..., None, None])[:, :, 0].mT


def _merge_largest(largest: Tensor, products: Tensor) -> Tensor:
    """Merge `products` (group size, groups, N) into `largest` (N, k), reading only top groups."""
    k, group_maxima = largest.shape[1], products.amax(0).T.contiguous()
    group_count = min(k, group_maxima.shape[1])
    if largest.is_cpu:  # on a GPU, reading the count would synchronize the device
        group_count = min(k, int((group_maxima > largest.amin(1, keepdim=True)).sum(1).max()))
    groups = group_maxima.topk(group_count, sorted=False).indices
    candidates = products.permute(2, 0, 1).gather(2, groups[:, None].expand(-1, _GROUP_SIZE, -1))
    return torch.cat([largest, candidates.flatten(1)], 1).topk(k, sorted=False).values


def import_faiss() -> Any:
    """Return the `faiss` module, or raise a `UserError` that names the extras."""
    try:
        import faiss
    except ImportError as error:
        raise UserError("Searching with faiss needs the faiss-cpu or faiss-gpu extra.") from error
    return faiss


def search_with_faiss(queries: Tensor, bank: Tensor, k: int, approximate: bool = False) -> Tensor:
    """Return the result of `search_inner_products`, computed by faiss where it supports `k`."""
    faiss = import_faiss()
    if _uses_faiss_gpu(bank):
        if k > _FAISS_GPU_MAX_K:
            return search_inner_products(queries, bank, k)
        if not approximate:  # reads the bank in place, where a flat index would copy it
            options = {"metric": faiss.METRIC_INNER_PRODUCT, "device": bank.device.index}
            with torch.cuda.device_of(bank):
                return faiss.knn_gpu(
                    _get_gpu_resources(), queries.contiguous(), bank, k, **options
                )[0]
    key = id(bank), approximate
    if key not in _faiss_indexes:
        _faiss_indexes[key] = _build_index(bank, approximate)
        weakref.finalize(bank, _faiss_indexes.pop, key)
    results = _faiss_indexes[key].search(queries.cpu().numpy(), k)
    products, indices = (torch.from_numpy(array).to(queries.device) for array in results)
    if (is_incomplete := indices[:, -1] < 0).any():  # the probed cells held fewer than k rows
        products[is_incomplete] = search_inner_products(queries[is_incomplete], bank, k)
    return products


def _uses_faiss_gpu(bank: Tensor) -> bool:
    return bank.is_cuda and import_faiss().get_num_gpus() > 0  # faiss-cpu reports 0


@cache
def _get_gpu_resources() -> Any:
    import faiss.contrib.torch_utils  # makes `knn_gpu` accept CUDA tensors

    return faiss.StandardGpuResources()


def _build_index(bank: Tensor, approximate: bool) -> Any:
    faiss, (row_count, feature_size) = import_faiss(), bank.shape
    cell_count = min(math.isqrt(row_count), row_count // _MIN_ROWS_PER_CELL)
    if approximate and cell_count:
        index = faiss.index_factory(
            feature_size, f"IVF{cell_count},SQ8", faiss.METRIC_INNER_PRODUCT
        )
        training_rows = bank[sample_indices(row_count, 0, _MIN_ROWS_PER_CELL * cell_count)]
        index.train(training_rows.cpu().numpy())
        index.nprobe = math.ceil(_PROBED_CELL_FRACTION * cell_count)
    else:
        index = faiss.IndexFlatIP(feature_size)
    if _uses_faiss_gpu(bank):
        index = faiss.index_cpu_to_gpus_list(index, gpus=[bank.device.index])
    for rows in bank.split(65_536):
        index.add(rows.cpu().numpy())
    return index
