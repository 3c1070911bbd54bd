"""The precedence of the sources of a setting, in every front end."""

import numpy as np
import pytest
import yaml
from support import create_toy_loaders

from openood_replicas import ReplicaMedian, evaluate, fit_detector
from openood_replicas.config.resolver import ConfigSource, create_layer, resolve_config
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.listing import iter_list_entries

MEAN, STD = [0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]
# From the highest precedence to the lowest. Each case has its own source and all below it.
RECIPES = {"argument": "identity", "user_yaml": "flip", "record": "crop", "default": "crop_flip"}
# With replicas, and on data other than OpenOOD's benchmarks.
HYPERPARAMETERS = {
    "ebo": {"temperature": 1},
    "knn": {"K": 1, "alpha": 1.0, "search": "torch"},
    "mds": {"shrinkage": 0.1, "alpha": 1.0},
}


def test_resolve_config_orders_layers_by_source():
    layers = [
        create_layer(
            ConfigSource.BENCHMARK, "a", {"seed": 1, "bank": "clean", "sampling": "random"}
        ),
        create_layer(ConfigSource.ARGUMENT, "b", {"seed": 2, "bank": None}),
        create_layer(ConfigSource.RECORD, "c", {"seed": 3, "bank": "augmented"}),
    ]
    config = resolve_config(*layers)
    assert (config.seed, config.bank, config.sampling) == (2, "augmented", "random")
    assert config.describe_sources() == {
        "seed": "argument",
        "bank": "record",
        "sampling": "benchmark",
    }


@pytest.fixture(scope="module")
def benchmark_config(data_root):
    def list_images(name, count):
        entries = iter_list_entries(data_root / f"benchmark_imglist/cifar10/{name}.txt")
        return [(str(data_root / "images_classic" / x), label) for _, x, label in entries][:count]

    sets = {"train": list_images("train_cifar10", 60), "test": list_images("test_cifar10", 4)}
    sets |= {"val": list_images("val_cifar10", 40), "far": {"tin": list_images("test_tin", 4)}}
    return sets | {"name": "own", "num_classes": 10, "image_size": 32, "mean": MEAN, "std": STD}


def run_runner(network, benchmark, name, options, monkeypatch):
    report = evaluate(network, benchmark, postprocessor=f"replica_{name}", replicas=1, **options)
    return report.runs[0][-1].settings


def run_fit(network, benchmark, name, options, monkeypatch):
    options = options | {"replicas": 1, "pictures": False, "allow_chance": True}
    return fit_detector(network, benchmark, f"replica_{name}", **options).scorer.candidate.to_dict()


def run_postprocessor(network, benchmark, name, options, monkeypatch):
    opened = load_benchmark(benchmark)
    # As `register_benchmark` does, which needs OpenOOD.
    monkeypatch.setattr(
        "openood_replicas.plugin.postprocessors.get_dataset_benchmark", lambda _: opened
    )
    loaders = create_toy_loaders(benchmark=opened)
    postprocessor = ReplicaMedian(name, 1, **options)
    postprocessor.setup(network, loaders["id"], loaders["ood"])
    return postprocessor._candidate.to_dict()


@pytest.mark.parametrize("run_front_end", [run_runner, run_fit, run_postprocessor])
@pytest.mark.parametrize(
    ("source", "name"), list(zip(RECIPES, ["knn", "mds", "ebo", "ebo"], strict=True))
)
def test_front_ends_resolve_same_settings(
    run_front_end, source, name, net, benchmark_config, monkeypatch
):
    sources = list(RECIPES)[list(RECIPES).index(source) :]
    recipes = {key: RECIPES[key] for key in sources}
    net.training_record["recipe"] = recipes.get("record")
    benchmark = benchmark_config | {"augment": recipes.get("user_yaml")}
    options = {"augment": recipes.get("argument"), "precision": "fp32"}
    monkeypatch.setattr(
        "openood_replicas.engine.selection.select_accuracy_preserving_sampler", lambda x, _: x
    )
    settings = run_front_end(net, benchmark, name, options, monkeypatch)
    actual = settings["recipe"]["name"], settings["hyperparameters"], settings["reduce"]
    assert actual == (RECIPES[source], HYPERPARAMETERS[name], "median")


def test_results_record_source_of_each_setting(run, tmp_path):
    (path := tmp_path / "postprocessors/replica.yml").parent.mkdir()
    path.write_text(yaml.safe_dump({"postprocessor": {"replica_args": {"std": 0.3, "seed": 4}}}))
    report = run(postprocessor="replica_msp", replicas=1, ood=["tin"], config_root=tmp_path)
    sources = report.provenance["runs"][0]["sources"]
    actual = {key: sources[key] for key in ("replicas", "std", "seed", "mean", "bank")}
    assert actual == {
        "replicas": "argument",
        "std": "user_yaml",
        "seed": "user_yaml",
        "mean": "record",
        "bank": "benchmark",
    }


def test_replica_assignment_leaves_plain_detector_unchanged(run):
    options = {"postprocessor": "replica_knn", "replicas": 1, "augment": "identity", "ood": ["tin"]}
    report = run(set="replica_knn.K=1", **options)
    assert [result.settings["hyperparameters"]["K"] for result in report.runs[0]] == [50, 1]
    assert report.rows[-1]["AUROC_gain"] == 0


def test_unswept_value_list_selects_its_first_value():
    generator = np.random.default_rng(0)
    sets = {name: generator.normal(size=(80, 4)) for name in ("train", "test", "far/noise")}
    [[result]] = evaluate(features=sets, postprocessor="knn", set="knn.K_list=[3,7]").runs
    assert result.settings["hyperparameters"]["K"] == 3
