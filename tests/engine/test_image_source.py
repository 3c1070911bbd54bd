"""The feature store by row, and what is decoded, hashed and computed around it."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import concatenate_scores
from torchvision import transforms

from openood_replicas.backbones.model import Model
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.cli import main
from openood_replicas.data.images import ImageSet
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.data.workers import PREFETCH_DEPTH, WorkerPool
from openood_replicas.detectors.base import Outputs
from openood_replicas.engine.cache import Cache
from openood_replicas.engine.image_source import ImageSource, RunContext
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler

JOB = {"postprocessor": "replica_knn", "replicas": 2, "ood": ["tin"]}
SAMPLER = Sampler(load_recipe("crop_flip"))
ARRAYS = np.random.default_rng(0).integers(0, 256, (40, 9, 9, 3), np.uint8)


class CornerBackbone:
    key = "corner"

    def __init__(self):
        self.row_count = 0

    def __call__(self, inputs):
        self.row_count += len(inputs)
        return Outputs(inputs[:, :, 0, 0], inputs[:, :, 4, 4], [inputs[:, :0, 0, 0]])


@pytest.fixture
def create_source(tmp_path, monkeypatch):
    def create_set(size, persistent=True, is_read_again=False, arrays=ARRAYS):
        model = Model(torch.nn.Identity(), "", ResizeCrop(size, size), Normalization(0, 1), None)
        caches = Cache(tmp_path / "cache") if persistent else None, Cache(tmp_path / "temporary")
        context = RunContext(model, torch.device("cpu"), pool, *caches)
        return ImageSource(
            "val", ImageSet.from_source(arrays), CornerBackbone(), context, is_read_again
        )

    monkeypatch.setattr(ImageSource, "_get_batch_size", lambda _: 4)
    with WorkerPool(2) as pool:
        yield create_set


@pytest.fixture
def decoded_rows(monkeypatch):
    rows, original = [], ImageSet.load_pixels

    def record_rows(images, *arguments, **keywords):
        rows.extend(images.rows)
        return original(images, *arguments, **keywords)

    monkeypatch.setattr(ImageSet, "load_pixels", record_rows)
    return rows


def read_features(source):
    def get_features(views):
        return [
            torch.cat([views.clean.features, views.get_replica_outputs(SAMPLER, [1]).logits], 1)
        ]

    return torch.cat([batch for [batch] in source.map_batches(get_features, "")])


@pytest.mark.parametrize("size", [8, 65])
@pytest.mark.parametrize("persistent", [True, False])
def test_stored_row_is_never_computed_again(create_source, decoded_rows, size, persistent):
    expected = read_features(create_source(size, persistent=False))
    source, order = create_source(size, persistent, True), np.random.default_rng(0).permutation(40)
    decoded_rows.clear()
    for rows in (order[:13], np.arange(40), order):
        assert read_features(source.select_rows(rows)).equal(expected[rows])
    assert source.backbone.row_count == 2 * 40 and sorted(decoded_rows) == list(range(40))


def test_persistent_rows_are_keyed_by_content(create_source):
    expected = read_features(create_source(8)).flip(0)
    source = create_source(8, arrays=ARRAYS[::-1])
    assert read_features(source).equal(expected) and source.backbone.row_count == 0


def test_run_without_cache_hashes_nothing_and_keeps_only_reread_sets(create_source, monkeypatch):
    monkeypatch.delattr(ImageSet, "hash_files")
    source = create_source(8, persistent=False)
    read_features(source)
    assert source.context.temporary_cache.get_size() == 0
    read_features(replace(source, is_read_again=True))
    assert source.context.temporary_cache.get_size() > 0


def test_prefetch_decodes_ahead_when_only_replicas_are_missing(create_source, monkeypatch):
    source, is_last_decoded, original = create_source(65), threading.Event(), ImageSet.load_pixels
    list(source.map_batches(lambda views: [views.clean.logits], ""))

    def record_last_batch(images, *arguments, **keywords):
        if 39 in images.rows:
            is_last_decoded.set()
        return original(images, *arguments, **keywords)

    monkeypatch.setattr(ImageSet, "load_pixels", record_last_batch)
    batches = source.map_batches(lambda views: views.get_replica_outputs(SAMPLER, [0]).tensors, "")
    for _ in range(10 - PREFETCH_DEPTH):
        next(batches)
    assert is_last_decoded.wait(30) and len(list(batches)) == PREFETCH_DEPTH


def get_replica_scores(report):
    return concatenate_scores(report.runs[0][-1])


def test_warm_cache_serves_another_detector(run, batch_sizes):
    run(**JOB)
    batch_sizes.clear()
    run(**JOB | {"postprocessor": "replica_cod"})
    assert not batch_sizes


def test_no_cache_leaves_cache_directory_empty(run, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENOOD_REPLICAS_CACHE", str(tmp_path))
    run(**JOB | {"postprocessor": "replica_ebo"}, cache=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        "weights",
        {"augment": "crop_flip"},
        {"seed": 1},
        {"sampling": "random"},
        {"std": [0.3]},
        {"bank": "augmented"},
    ],
    ids=str,
)
def test_changed_setting_never_hits_old_entry(run, net, change, tmp_path):
    job = JOB | {"network": net, "checkpoint": None, "cache_dir": tmp_path}
    previous = get_replica_scores(run(**job))
    if change == "weights":
        net.layer2[0].bn1.running_mean += 0.1
    else:
        job |= change
    actual = get_replica_scores(run(**job))
    assert not np.allclose(actual, previous, atol=1e-4)
    job |= {"cache_dir": None, "cache": False}
    np.testing.assert_array_equal(actual, get_replica_scores(run(**job)))


def test_changed_image_is_the_only_row_computed_again(run, data_root, tmp_path, batch_sizes):
    job = JOB | {"data_root": shutil.copytree(data_root, tmp_path / "data")}
    previous = get_replica_scores(run(**job))
    Image.new("RGB", (8, 8), "red").save(tmp_path / "data/images_classic/tin/test/3.png")
    batch_sizes.clear()
    actual = get_replica_scores(run(**job))
    assert batch_sizes == [1, 1, 1] and np.flatnonzero(actual != previous).tolist() == [40 + 3]
    # Rounding depends on the batch size, so the reference is an uncached set of only that image.
    list_file = tmp_path / "data/benchmark_imglist/cifar10/test_tin.txt"
    list_file.write_text("tin/test/3.png -1\n")
    expected = get_replica_scores(run(**job, cache=False))
    np.testing.assert_array_equal(actual[[*range(40), 40 + 3]], expected)


def test_python_code_is_never_cached(run, net, batch_sizes):
    class CustomNetwork(torch.nn.Sequential):
        pass

    for options, expected in (
        ({"augment": transforms.RandomAffine(9)}, 2 * 51),
        ({"network": CustomNetwork(net), "checkpoint": None}, 393),
    ):
        run(**JOB, **options)
        batch_sizes.clear()
        run(**JOB, **options)
        assert sum(batch_sizes) == expected


def test_hooked_network_does_not_read_features_of_unhooked_one(run, net):
    job = {"network": net, "checkpoint": None, "postprocessor": "mls", "ood": ["tin"]}
    unhooked = concatenate_scores(run(**job).runs[0][0])
    net.layer4.register_forward_pre_hook(lambda _, inputs: inputs[0] / 2)
    assert (concatenate_scores(run(**job).runs[0][0]) != unhooked).all()


def test_damaged_shards_are_computed_again(create_source):
    expected = read_features(source := create_source(8))
    for index, path in enumerate(sorted(source.context.persistent_cache.list_files())):
        content = bytearray(path.read_bytes())
        content[-1 - 7 * index % 130] ^= 0x40
        path.write_bytes(content if index % 5 else content[:100])
    for is_repaired in (False, True):
        source = create_source(8)
        assert read_features(source).equal(expected)
        assert (source.backbone.row_count == 0) == is_repaired


def test_unwritable_cache_changes_no_score(run, tmp_path, caplog):
    (tmp_path / "features").touch()
    job = JOB | {"postprocessor": "replica_ebo"}
    actual = get_replica_scores(run(**job, cache_dir=tmp_path))
    np.testing.assert_array_equal(actual, get_replica_scores(run(**job, cache=False)))
    assert "without writing to the cache" in caplog.text


@pytest.mark.parametrize("interrupted_call", [2, 7])
def test_run_resumes_after_interrupt(
    checkpoint, data_root, tmp_path, monkeypatch, capsys, interrupted_call
):
    calls, forward = [], TorchBackbone.__call__

    def raise_interrupt(self, inputs):
        calls.append(len(inputs))
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return forward(self, inputs)

    command = ["eval", "--checkpoint", str(checkpoint), "--data-root", str(data_root)]
    command += ["--postprocessor", "replica_mds_n3", "--ood", "tin", "--precision", "fp32"]
    assert not main([*command, "--no-cache"])
    expected = capsys.readouterr().out
    monkeypatch.setattr(TorchBackbone, "__call__", raise_interrupt)
    assert [main([*command, "--cache-dir", str(tmp_path)]) for _ in range(2)] == [130, 0]
    assert capsys.readouterr().out == expected
    assert len(calls) == 1 + 2 * (1 + 3) + 1  # the training set, two test sets, the lost call
