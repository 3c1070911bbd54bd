"""Invalid files and flags get a short error message, and no user file is lost."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import create_config

from openood_replicas import UserError
from openood_replicas.api.job import Job
from openood_replicas.cli import main


@pytest.fixture
def get_eval_error(fails, checkpoint, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint.parent, "s0")
    return lambda *flags: fails(
        "eval", "--checkpoint", "s0/best.ckpt", "--data-root", data_root, *flags
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("APS_mode: 'False'", "`APS_mode` must be true or false"),
        ("postprocessor_args: {K: '50'}", "`K` must be a whole number, not '50'"),
        ("postprocessor_args: {K: true}", "`K` must be a whole number"),
        ("postprocessor_args: {k: 5}", "Did you mean 'K'"),
        ("postprocessor_args: [5]", "`postprocessor_args` must be `key: value`"),
        ("postprocessor_sweep: {K_list: [5, many]}", "not 'many'"),
        ("replica_args: {reduce: [mean]}", "Unknown reduce in"),
        ("replica_args: {replicas: true}", "`replicas` must be a whole number"),
        ("replica_args: {augment: 3}", "A recipe is a name"),
    ],
)
def test_eval_rejects_invalid_postprocessor_yaml(get_eval_error, tmp_path, text, message):
    (tmp_path / "configs/postprocessors").mkdir(parents=True)
    (tmp_path / "configs/postprocessors/replica_knn.yml").write_text(f"postprocessor:\n  {text}")
    assert message in get_eval_error("--postprocessor", "replica_knn")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exif: 'no'", "`exif` must be true or false"),
        ("classes: 5", "`classes` must be a list"),
        ("classes: [a, a]", "twice"),
        ("mean: 0.5, 0.5, 0.5\nstd: 1", "as [0.5, 0.5, 0.5]"),
        ("mean: {a: 1}\nstd: 1", "one number or three"),
        ("image_size: 32\nsource_size: 0", "`source_size` must be at least 1, not 0"),
        ("augment: os:getcwd", "names no code"),
        ("source_size: 8", "needs `image_size`"),
        ("far: {x: {demo: face}}", "Did you mean 'faces'"),
        ("far: {x: {demo: faces, classes: 3}}", "`classes` must be a list"),
        ("far: {x: mine.yml}", "is not a directory"),
        ("dataset: 3", "not laid out as OpenOOD's"),
    ],
)
def test_eval_rejects_invalid_benchmark_yaml(get_eval_error, tmp_path, text, message):
    (tmp_path / "mine.yml").write_text("test: {demo: test}\n" + text)
    assert message in get_eval_error("--id-data", "mine.yml")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "os:getcwd"}, "Unknown architecture in"),
        ({"recipe": "os:getcwd"}, "Unknown recipe in"),
        ({"framing": {"size": 32}}, "`framing` is not as training wrote it"),
        ({"normalisation": 3}, "`normalisation` is not"),
        ({"id_data": 3}, "`id_data` must be text"),
    ],
)
def test_eval_rejects_invalid_checkpoint_record(get_eval_error, tmp_path, change, message):
    record = tmp_path / "s0/best.ckpt.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert message in get_eval_error()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pixel-range 4095 0", "pixel_range is the values of black and white"),
        ("--classes a a", "twice"),
        ("--size 0", "--size must be"),
        ("--config-root nowhere", "has no `postprocessors` directory"),
        ("--augment crop@crop.padding=", "Give crop.padding a value"),
        ("--augment os:sep", "cannot be called"),
        ("--far =s0", "NAME=PATH"),
        ("--far s0", "no ID set"),
        ("--postprocessor KNN", "Did you mean 'knn'"),
    ],
)
def test_eval_rejects_invalid_flag_value(get_eval_error, flags, message):
    assert message in get_eval_error(*flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.nesterov maybe", "`nesterov` must be true or false"),
        ("--network.width 0", "width must be"),
        ("--precision int8", "for evaluation only"),
        ("--optimizer.lr ~", "`lr` has no value"),
        ("--preprocessor crop", "`preprocessor` must be `key: value`"),
    ],
)
def test_train_rejects_invalid_override(fails, tmp_path, flags, message):
    assert message in fails("train", "--config", "demo", "--output_dir", tmp_path, *flags.split())


@pytest.mark.parametrize("shape", [(), (32, 32, 3), (2, 5, 32, 32), (2, 0, 0)])
def test_eval_rejects_npz_with_invalid_shape(get_eval_error, tmp_path, shape):
    np.savez(tmp_path / "set.npz", images=np.zeros(shape, np.uint8))
    assert "(N, H, W), (N, H, W, 3) or (N, 3, H, W)" in get_eval_error("--id-test", "set.npz")


@pytest.mark.parametrize("command", ["eval --json", "fit -o", "score detector unknown -o"])
@pytest.mark.parametrize("name", ["best.ckpt", "best.ckpt.json"])
def test_output_flag_rejects_checkpoint_path(fails, checkpoint, tmp_path, command, name):
    before = shutil.copy(checkpoint.with_name(name), tmp_path / name).read_bytes()
    assert "did not write it" in fails(*command.split(), tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_commands_replace_earlier_output(checkpoint, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("a.png")
    flags = [
        "--root",
        str(checkpoint.parent),
        "--data-root",
        str(data_root),
        "--postprocessor",
        "msp",
    ]
    for _ in range(2):
        assert not main(["eval", *flags, "--ood", "tin", "--json", "rows.json"])
        assert not main(["fit", *flags, "-o", "detector"])
        assert not main(["score", "detector", "a.png", "-o", "verdicts.csv"])


def test_weights_option_selects_state_dict(net, tmp_path):
    averaged = {key: value * 2 for key, value in net.state_dict().items()}
    torch.save({"model": net.state_dict(), "model_ema": averaged}, path := tmp_path / "both.pt")
    job = Job(create_config(checkpoint=path, weights="model_ema"))
    assert torch.equal(
        job.load_fitted_model(path, job.open_benchmark([])).network.fc.bias, averaged["fc.bias"]
    )


def test_layers_option_accepts_single_name(run):
    assert run(layers="layer1", ood="tin").provenance["runs"][0]["layers"] == ("layer1",)


def test_evaluate_warns_on_overlap_and_unfinished_training(run, checkpoint, data_root, tmp_path):
    for name in ("train/0/0.png", "test/0/0.png", "test/0/1.png", "far/2.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data_root / "images_classic/cifar10/test" / name[-5:], tmp_path / name)
    shutil.copytree(checkpoint.parent, tmp_path / "s0")
    record = tmp_path / "s0/best.ckpt.json"
    record.write_text(record.read_text().replace('"finished": true', '"finished": false'))
    sets = {"train": "train", "test": "test", "far": {"x": "far"}}
    id_data = sets | {"base": tmp_path, "num_classes": 10}
    text = repr(run(id_data=id_data, checkpoint=tmp_path / "s0/best.ckpt"))
    assert "1 images of test are also in train" in text and "far/x are also" not in text
    assert "is unfinished" in text
    (tmp_path / "far/loop").symlink_to(tmp_path / "far")
    with pytest.raises(UserError, match="links back"):
        run(id_data=id_data)


def test_eval_rejects_seeds_with_different_recipes(fails, checkpoint, data_root, tmp_path):
    for seed in ("s0", "s1"):
        shutil.copytree(checkpoint.parent, tmp_path / seed)
    record = tmp_path / "s1/best.ckpt.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"recipe": "identity"}))
    assert "differ in recipe" in fails("eval", "--root", tmp_path, "--data-root", data_root)
