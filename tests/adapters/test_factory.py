"""Custom methods of each kind, named as `module:Name` or passed as objects."""

import pickle
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from pytorch_ood import detector as pytorch_ood
from support import concatenate_scores, read_code_blocks

from openood_replicas import ReplicaMedian, register
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.cli import main
from openood_replicas.detectors.base import DETECTORS

ENERGY_SOURCE = """
from dataclasses import dataclass
from scipy.special import logsumexp
from openood_replicas import Detector

def score_logits(logits, t=1):
    return t * logits.div_(t).logsumexp(1)

def score_features(features, weight, bias, t=1):
    return t * ((features @ weight.T + bias) / t).logsumexp(1)

def score_images(net: ForTheTypeCheckerOnly, images, t=1):
    return t * (net(images) / t).logsumexp(1)

@dataclass
class Estimator:
    t: float = 1
    def fit(self, X, y): assert len(X) == len(y) == 240
    def score_samples(self, logits): return self.t * logsumexp(logits / self.t, 1)

@dataclass
class DetectorSubclass(Detector):
    t: float = 1
    sweepable = ("t",)
    def score(self, outputs): return score_logits(outputs.logits, self.t)

class Postprocessor:
    def __init__(self, config): self.t = config.postprocessor.postprocessor_args.get("t", 1)
    def setup(self, net, id_loaders, ood_loaders): pass
    def set_hyperparam(self, values): [self.t] = values
    def postprocess(self, net, data): return net(data).argmax(1), score_images(net, data, self.t)
"""
METHOD_NAMES = [
    "score_logits",
    "score_features",
    "score_images",
    "Estimator",
    "DetectorSubclass",
    "Postprocessor",
]
POSTPROCESSOR_SOURCE = "class f:\n def setup(self, *_): {}\n def postprocess(self, net, data): {}"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Return a function that writes mine.py to the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_module(code):
        sys.modules.pop("mine", None)
        sys.path_importer_cache.pop(str(tmp_path), None)
        Path("mine.py").write_text(code)

    yield write_module
    sys.modules.pop("mine", None)


@pytest.fixture
def eval_flags(data_root, checkpoint):
    flags = ["--data-root", data_root, "--checkpoint", checkpoint, "--ood", "tin"]
    return ["eval", *map(str, flags), "--precision", "fp32", "--postprocessor"]


@pytest.mark.parametrize(("key", "value"), [("", 3), ("_list", [0.1, 3, 30])])
def test_custom_methods_match_builtin_energy(key, value, write_module, run, caplog):
    write_module(ENERGY_SOURCE)
    values = {f"mine:{name}.t{key}": value for name in METHOD_NAMES} | {
        f"ebo.temperature{key}": value
    }
    names = [*(f"replica_mine:{name}" for name in METHOD_NAMES), "replica_ebo"]
    [results] = run(postprocessor=names, set=values, replicas=2, ood=["tin"], sweep=True).runs
    assert [result.base for result in results[::2]] == [name[8:] for name in names]
    for index, result in enumerate(results[:-2]):
        expected = results[-2 + index % 2]
        np.testing.assert_allclose(
            concatenate_scores(result), concatenate_scores(expected), rtol=1e-4, atol=1e-4
        )
        temperature = expected.settings["hyperparameters"]["temperature"]
        assert result.settings["hyperparameters"] == {"t": temperature}
        assert len(result.sweep) == 3 * bool(key)
    assert "needs more than features" not in caplog.text


@pytest.mark.slow
def test_documented_method_reuses_cache_after_edit(
    write_module, data_root, checkpoint, monkeypatch, capsys
):
    (_, method), (_, line), (_, script) = read_code_blocks("docs/own-methods.md")
    assert len(method.splitlines()) <= 15
    Path("data").symlink_to(data_root)
    shutil.copy(checkpoint, "model.ckpt")
    batch_sizes, forward = [], TorchBackbone.__call__
    monkeypatch.setattr(
        TorchBackbone, "__call__", lambda self, x: batch_sizes.append(len(x)) or forward(self, x)
    )
    flags = [*shlex.split(line)[1:], "--cache-dir", "cache", "--save-csv"]
    tables, image_counts = [], []
    for code in (method, method.replace("-np.min", "np.min")):
        write_module(code)
        batch_sizes.clear()
        assert not main(flags)
        tables.append(capsys.readouterr().out)
        image_counts.append(sum(batch_sizes))
    assert image_counts[0] >= 240 + 3 * 51 and image_counts[1] == 0
    assert re.search(r"replica_mine:Centres.* [+-][\d.]+ \[[+-][\d.]+, ", tables[0])
    assert tables[0] != tables[1]
    assert Path("model.ckpt.results/ood/replica_mine-Centres_n2.csv").exists()
    exec(script, {"__name__": "__main__"})
    assert "replica___main__:margin_n2: median of 2" in capsys.readouterr().out


def test_evaluate_accepts_instances_and_names(run, net, caplog):
    logit_knn = pytorch_ood.KNN(
        lambda images: net(images), k=5
    )  # its encoder is not the network's feature
    methods = [
        "replica_knn",
        ReplicaMedian("knn", 3, reduce="mean"),
        pytorch_ood.KNN(None, k=5),
        logit_knn,
    ]
    methods += ["pytorch_ood.detector:KNN", pytorch_ood.EnergyBased(net), "ebo"]
    values = ["knn.K=5", "pytorch_ood.detector:KNN.k=5"]
    [results] = run(postprocessor=methods, set=values, replicas=2, ood=["tin"]).runs
    knn, _, _, wrapped, cached, on_images, named, energy, ebo = results
    assert (wrapped.postprocessor, wrapped.replicas) == ("replica_knn_2", 3)
    assert wrapped.settings["reduce"] == "mean"
    for result in (cached, named):
        np.testing.assert_allclose(
            -(concatenate_scores(result) ** 2), concatenate_scores(knn), atol=1e-4
        )
    assert not np.allclose(concatenate_scores(on_images), concatenate_scores(cached), atol=1e-3)
    np.testing.assert_allclose(concatenate_scores(energy), concatenate_scores(ebo), atol=1e-4)
    assert caplog.text.count("needs more than features") == 1


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import absent_package", ModuleNotFoundError),
        ("open('absent')", FileNotFoundError),
        ("def f(logits): open('absent')", FileNotFoundError),
        (POSTPROCESSOR_SOURCE.format("self.absent", "pass"), AttributeError),
        (POSTPROCESSOR_SOURCE.format("pass", "{}['absent']"), KeyError),
    ],
)
def test_custom_exception_keeps_traceback(
    code, error, write_module, eval_flags, caplog, monkeypatch
):
    monkeypatch.setattr("openood_replicas.adapters.factory.find_openood_root", lambda: None)
    write_module(code)
    with pytest.raises(error, match="absent") as raised:
        main([*eval_flags, "mine:f"])
    assert raised.traceback[-1].path.name == "mine.py"
    assert "needs more than features" not in caplog.text


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        ("def f(x): pass", "", "does not say what it reads"),
        ("def f(net, features): pass", "", "does not say what it reads"),
        ("def f(logits): return logits", "", "one score for each"),
        ("def g(logits): pass", "", "mine"),
        ("def f(logits, t=1): pass", "--set mine:f.T=2", "Did you mean 't'"),
        ("def f(logits, t=1): pass", "--set mine:f.t=1,2", "must be a number"),
        ("def f(logits): pass", "--set knn.K=2", "postprocessor in --set"),
        ("def f(logits): pass", "--set K=2", "NAME.KEY=VALUE"),
        ("import openood_replicas as o\nclass f(o.Detector, name='knn'): pass", "", "is built in"),
    ],
)
def test_eval_rejects_invalid_custom_method(code, flags, message, write_module, eval_flags, fails):
    write_module(code)
    assert message in fails(*eval_flags, "mine:f", *flags.split())
    assert DETECTORS["knn"].__name__ == "KNN"


@pytest.mark.openood
@pytest.mark.slow
def test_evaluator_accepts_import_paths(write_module, net, data_root, run):
    register()
    from openood.evaluation_api import Evaluator

    write_module(ENERGY_SOURCE + "from openood.postprocessors import BasePostprocessor as Base")
    [[_, ebo, msp]] = run(postprocessor=["replica_ebo", "mine:Base"], ood=["tin"]).runs
    for name, expected in (("replica_mine:score_features", ebo), ("mine:Base", msp)):
        evaluator = Evaluator(
            net, "cifar10", str(data_root), postprocessor_name=name, num_workers=0
        )
        postprocessor, loader = evaluator.postprocessor, evaluator.dataloader_dict["id"]["test"]
        conf = postprocessor.inference(net, loader)[1]
        np.testing.assert_allclose(conf, expected.sets["test"].conf, atol=1e-3)
        assert (
            pickle.loads(pickle.dumps(postprocessor)).describe_settings()
            == postprocessor.describe_settings()
        )
