"""The cache's size limit, its compression, and full disks."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from openood_replicas.cli import main
from openood_replicas.engine.cache import ROW_KEY_BYTES, Cache

KEYS = [bytes(ROW_KEY_BYTES)]


def fill_cache(cache, count):
    for index in range(count):
        assert len(cache.get(str(index), lambda: [torch.rand(2500)])[0]) == 2500


def is_hit(cache, key):
    computed = [torch.rand(2500)]
    return cache.get(key, lambda: computed) is not computed


def test_cache_stays_within_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENOOD_REPLICAS_CACHE_GB", "5e-5")
    fill_cache(cache := Cache(tmp_path), 20)
    assert 0 < cache.get_size() <= 50_000


def test_cache_does_not_evict_entries_of_current_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENOOD_REPLICAS_CACHE_GB", "5e-5")
    Cache(tmp_path).get("of an older run", lambda: [torch.rand(9000)])
    caches = (Cache(tmp_path) for _ in range(3))
    misses = [[key for key in "abcdef" if not is_hit(cache, key)] for cache in caches]
    assert misses == [list("abcdef"), ["e", "f"], ["e", "f"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_table_uses_16_bits_only_if_lossless(tmp_path, dtype):
    expected = torch.randn(1, 2500).to(dtype).float()
    Cache(tmp_path).get_table("key").write_rows(KEYS, [expected])
    [actual] = Cache(tmp_path).get_table("key").read_rows(KEYS).columns
    assert actual.dtype == torch.float32 and actual.equal(expected)
    assert 0 < Cache(tmp_path).get_size() - 2500 * dtype.itemsize < 500


def test_table_does_not_store_nan(tmp_path):
    Cache(tmp_path).get_table("key").write_rows(KEYS, [torch.tensor([[1, torch.nan]])])
    assert Cache(tmp_path).get_size() == 0


def test_prune_removes_only_cache_files(tmp_path):
    fill_cache(cache := Cache(tmp_path), 1)
    cache.get_table("key").write_rows(KEYS, [torch.ones(1, 1)])
    (tmp_path / "features/user.safetensors").write_text("the user's")
    cache.prune(0)
    assert [path.name for path in (tmp_path / "features").iterdir()] == ["user.safetensors"]


def test_cache_reserves_disk_space(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**6))
    fill_cache(cache := Cache(tmp_path), 2)
    assert cache.get_size() == 0 and caplog.text.count("nearly full") == 1


def test_full_disk_preserves_earlier_result(fails, checkpoint, data_root, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "rows.json"
    command = ["eval", "--checkpoint", checkpoint, "--data-root", data_root, "--json", path]
    assert not main([*map(str, command), "--ood", "tin"])
    expected = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "rows.json" in fails(*command, "--ood", "svhn")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected
