"""Scoring through a real OpenOOD, in this process."""

import pickle
import shutil

import numpy as np
import pytest
from support import concatenate_scores, read_code_blocks, write_toy_medmnist
from survey import compare_front_ends

from openood_replicas import (
    CODPostprocessor,
    ReplicaMedian,
    UserError,
    evaluate,
    register,
    register_benchmark,
)
from openood_replicas.data.benchmark_config import find_benchmark_config
from openood_replicas.networks.base import build_network
from openood_replicas.plugin import factory, importer
from openood_replicas.plugin.importer import find_openood_configs, find_openood_root

pytestmark = pytest.mark.openood

RUNNABLE_NAMES = """adascale_a adascale_l ash cfood cider conf_branch dice dropout ebo fdbd gen
godin gradnorm gram iodin klm knn mcd mds mds_ensemble mls msp nci nnguide npos odin openmax
rankfeat react relation residual reweightood rmds rotpred scale she t2fnorm temp_scaling vra"""


def list_available_names():
    source = (
        find_openood_root()
        and (find_openood_root() / "openood/evaluation_api/postprocessor.py").read_text()
    )
    return [n for n in [*RUNNABLE_NAMES.split(), "ssd", "vim"] if not source or f"'{n}':" in source]


@pytest.fixture(autouse=True)
def register_plugin():
    register()


@pytest.fixture
def configs(tmp_path):
    """Copy OpenOOD's configs, with two replicas in fp32 and a sweep that suits the toy data."""
    directory = shutil.copytree(
        find_openood_configs() / "postprocessors", tmp_path / "configs/postprocessors"
    )
    (directory / "replica.yml").write_text(
        "postprocessor: {replica_args: {replicas: 2, precision: fp32}}"
    )
    (directory / "knn.yml").write_text(
        (directory / "knn.yml").read_text().replace("50, 100, 200, 500, 1000", "3, 90")
    )
    with (directory / "residual.yml").open("a") as file:
        file.write("  APS_mode: False\n")  # v1.5 fails without this key
    return directory.parent


@pytest.fixture
def create_evaluator(net, data_root, configs):
    from openood.evaluation_api import Evaluator

    def create_instance(name=None, network=net, id_name="cifar10", root=data_root, **options):
        directories = str(root), str(configs)
        return Evaluator(
            network.cuda(), id_name, *directories, postprocessor_name=name, num_workers=0, **options
        )

    return create_instance


def compute_id_scores(evaluator):
    return evaluator.postprocessor.inference(
        evaluator.net, evaluator.dataloader_dict["id"]["test"]
    )[1]


@pytest.mark.parametrize("name", list_available_names())
@pytest.mark.slow
def test_identity_replica_gives_base_scores(name, checkpoint, data_root):
    if name == "openmax" and "libmr" in importer.missing_packages:
        pytest.skip("needs libmr: pip install cython, then pip install --no-build-isolation libmr")
    actual = compare_front_ends(name, checkpoint, data_root)
    expected = "runs" if name in ("cfood", "gram") and actual["Random"] else "same scores"
    assert actual["replica_ in the Evaluator"] == actual["replica_ in our runner"] == expected


@pytest.mark.slow
def test_evaluator_matches_runner_in_scores_sweep_and_metrics(create_evaluator, run, configs):
    openood_evaluator = create_evaluator("replica_knn", batch_size=7)
    table = openood_evaluator.eval_ood()
    report = run(postprocessor="replica_knn", config_root=configs, sweep=True)
    result = report.runs[0][1]
    assert openood_evaluator.postprocessor.get_hyperparam() == [
        result.settings["hyperparameters"]["K"]
    ]
    np.testing.assert_allclose(
        openood_evaluator.scores["ood"]["far"]["svhn"][1], result.sets["far/svhn"].conf, atol=1e-5
    )
    rows = [row for row in report.rows if row["replicas"]]
    assert [row["dataset"] for row in rows] == list(table.index)
    fpr = "FPR@95_ID_positive" if "CCR_1" in table else "FPR@95"  # v1.5 has ID as positive
    np.testing.assert_allclose(
        table[["FPR@95", "AUROC", "ACC"]], [[r[fpr], r["AUROC"], r["ACC"]] for r in rows]
    )
    if "CCR_1" not in table:
        np.testing.assert_allclose(
            table[["AUPR_IN", "AUPR_OUT"]], [[r["AUPR_IN"], r["AUPR_OUT"]] for r in rows]
        )


@pytest.mark.parametrize("name", ["replica_knn", "replica_ash", "odin", "replica_fusion"])
def test_engines_give_same_scores(run, name, configs):
    job = {
        "postprocessor": name,
        "config_root": configs,
        "ood": ["tin"],
        "sweep": "odin" not in name,
    }
    for native, openood_result in zip(
        run(**job).runs[0], run(**job, engine="openood").runs[0], strict=True
    ):
        np.testing.assert_allclose(
            concatenate_scores(native), concatenate_scores(openood_result), rtol=1e-3, atol=1e-4
        )


@pytest.mark.slow
def test_identity_replica_has_no_gain_in_evaluator(run, monkeypatch):
    monkeypatch.setattr("openood_replicas.engine.precision.get_fastest_precision", lambda _: "bf16")
    job = {"postprocessor": "replica_mds", "augment": "identity", "replicas": 1, "ood": ["tin"]}
    job |= {"engine": "openood", "precision": "bf16"}
    clean, replicated = run(**job, bank="clean").runs[0]
    np.testing.assert_array_equal(concatenate_scores(replicated), concatenate_scores(clean))
    _, shrunk = run(**job).runs[0]  # by default, its baseline is the clean image with the shrinkage
    for name, scores in shrunk.sets.items():
        np.testing.assert_array_equal(scores.conf, shrunk.matched[name].conf)


@pytest.mark.parametrize(
    "options",
    [
        {"postprocessor": "replica_knn", "bank": "augmented", "augment": ["crop", "crop_flip"]},
        {"postprocessor": "replica_react", "reduce": "features"},
        {"postprocessor": "replica_mds_ensemble", "bank": "augmented", "sweep": False},
    ],
    ids=["recipe search", "mean feature", "reads images"],
)
def test_engines_agree_on_replica_options(run, configs, options):
    job = {"config_root": configs, "ood": ["tin"], "sweep": True} | options
    for native, openood_result in zip(
        run(**job).runs[0], run(**job, engine="openood").runs[0], strict=True
    ):
        assert native.settings == openood_result.settings
        np.testing.assert_allclose(
            concatenate_scores(native), concatenate_scores(openood_result), rtol=1e-3, atol=1e-4
        )


def test_evaluator_uses_benchmark_bank(create_evaluator, data_root, run, configs):
    config = find_benchmark_config("cifar10", data_root)[0] | {
        "name": "b",
        "base": data_root,
        "bank": "augmented",
    }
    actual = compute_id_scores(create_evaluator("replica_mds", id_name=register_benchmark(config)))
    job = {"config_root": configs, "bank": "augmented", "ood": ["tin"]}
    expected = run(postprocessor="replica_mds", **job).runs[0][1].sets["test"].conf
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_register_replaces_only_ssd_and_nnguide(create_evaluator, configs, caplog):
    config_paths = set(configs.rglob("*"))
    register()
    changed = {
        name for name, entry in factory.builtin.items() if factory.get_registry()[name] is not entry
    }
    assert changed == {"ssd", "nnguide"} & set(factory.builtin)
    assert type(create_evaluator("knn").postprocessor).__module__.startswith("openood.")
    for name in ("cod", "ssd", "replica_mds_norm_n3"):
        last_evaluator = create_evaluator(name)
    assert last_evaluator.postprocessor.replicas == 3 and set(configs.rglob("*")) == config_paths
    assert "ssd is openood-replicas' own" in caplog.text and not hasattr(np, "sctypes")


def test_late_registered_postprocessor_gets_replicas(create_evaluator, monkeypatch):
    from openood.postprocessors import BasePostprocessor

    class CustomPostprocessor(BasePostprocessor):
        def postprocess(self, net, data):
            conf, pred = net(data).max(1)
            return pred, conf

    monkeypatch.setitem(factory.get_registry(), "mine", CustomPostprocessor)
    expected = compute_id_scores(create_evaluator("replica_mls"))
    np.testing.assert_allclose(
        compute_id_scores(create_evaluator("replica_mine")), expected, atol=1e-4
    )
    instance = ReplicaMedian(CustomPostprocessor(None), replicas=2, precision="fp32")
    assert isinstance(instance, BasePostprocessor) and isinstance(
        CODPostprocessor(), BasePostprocessor
    )
    np.testing.assert_allclose(
        compute_id_scores(create_evaluator(postprocessor=instance)), expected, atol=1e-4
    )


def test_rotpred_rejects_rotation(create_evaluator):
    with pytest.raises(UserError, match="upright"):
        create_evaluator(
            postprocessor=ReplicaMedian(factory.builtin["rotpred"](None), augment="tissue")
        )


def test_evaluator_rejects_stale_pickle(create_evaluator, configs):
    saved = pickle.dumps(create_evaluator("replica_react").postprocessor)
    assert (
        create_evaluator("replica_react", postprocessor=pickle.loads(saved)).postprocessor.replicas
        == 2
    )
    with pytest.raises(UserError, match="another network"):
        create_evaluator(
            "replica_react",
            build_network("resnet18_32x32", 10, 8),
            postprocessor=pickle.loads(saved),
        )
    (configs / "postprocessors/replica.yml").write_text(
        "postprocessor: {replica_args: {replicas: 3}}"
    )
    with pytest.raises(UserError, match="other settings"):
        create_evaluator("replica_react", postprocessor=pickle.loads(saved))


@pytest.mark.parametrize("prefix", ["", "replica_"])
@pytest.mark.parametrize(
    "name",
    sorted(
        {"vim", "residual", "dice", "gradnorm", "nci", "fdbd", "scale", "adascale_a"}
        & set(list_available_names())
    ),
)
def test_linear_head_method_rejects_cosine_head(create_evaluator, name, prefix):
    with pytest.raises(UserError, match="cosine"):
        compute_id_scores(
            create_evaluator(prefix + name, build_network("resnet18_32x32_cosine", 10, 8).eval())
        )


def test_evaluator_runs_pathmnist(create_evaluator, tmp_path, configs):
    write_toy_medmnist(tmp_path)
    net = build_network("resnet18_32x32", 9, 8).eval()
    with pytest.raises(UserError, match="Missing sets: tissuemnist"):
        create_evaluator("msp", net, "pathmnist", tmp_path)
    name = register_benchmark("pathmnist", "some_pathmnist", ood=["breastmnist"])
    table = create_evaluator("replica_knn", net, name, tmp_path).eval_ood()
    options = {"data_root": tmp_path, "config_root": configs, "ood": ["breastmnist"]}
    report = evaluate(net, "pathmnist", postprocessor="replica_knn", **options)
    assert table["AUROC"]["farood"] == pytest.approx(report.rows[-1]["AUROC"], abs=0.5)
    assert np.isnan(table["AUROC"]["nearood"])


def test_evaluator_runs_pathmnist_shifts(create_evaluator, tmp_path):
    write_toy_medmnist(tmp_path)
    net, ood = build_network("resnet18_32x32", 6, 4).eval(), ["held_out"]
    openood_evaluator = create_evaluator(
        "mls", net, register_benchmark("pathmnist_openset", "open", ood=ood), tmp_path
    )
    table = openood_evaluator.eval_ood(fsood=True)
    options = {"data_root": tmp_path, "ood": ood, "fsood": True, "precision": "fp32"}
    report = evaluate(net, "pathmnist_openset", postprocessor="mls", **options)
    for shift in ("stain", "blur", "jpeg"):
        expected = report.runs[0][0].sets[f"csid/{shift}"].conf
        np.testing.assert_allclose(openood_evaluator.scores["csid"][shift][1], expected, atol=1e-6)
    assert table["AUROC"]["nearood"] == pytest.approx(report.rows[-1]["AUROC"], abs=0.5)


def test_evaluator_skips_sweep_without_validation_set(create_evaluator, data_root, run, caplog):
    config = find_benchmark_config("cifar10", data_root)[0] | {
        "name": "mine",
        "base": data_root,
        "ood_val": None,
    }
    table = create_evaluator("knn", id_name=register_benchmark(config)).eval_ood()
    assert "No sweep" in caplog.text
    assert table["AUROC"]["farood"] == pytest.approx(run(postprocessor="knn").rows[-1]["AUROC"])


def test_missing_package_error_names_package(create_evaluator, monkeypatch):
    from openood.postprocessors import openmax_postprocessor

    monkeypatch.setattr(openmax_postprocessor, "libmr", importer._StubModule("libmr"))
    with pytest.raises(UserError, match="needs the package libmr"):
        create_evaluator("replica_openmax")


def test_sweep_reports_used_hyperparameter(run, configs):
    path = configs / "postprocessors/dice.yml"
    path.write_text(path.read_text().replace("False", "True").replace("[90]", "[10, 50]"))
    job = {"postprocessor": "dice", "config_root": configs, "ood": ["tin"]}
    swept = run(**job, sweep=True).runs[0][0]
    [(name, selected)] = swept.settings["hyperparameters"].items()
    path.write_text(path.read_text().replace("p: 90", f"{name}: {selected}"))
    assert selected in (10, 50) and len({entry["val_AUROC"] for entry in swept.sweep}) == 2
    np.testing.assert_array_equal(
        concatenate_scores(swept), concatenate_scores(run(**job).runs[0][0])
    )


def test_user_registry_entry_takes_precedence(create_evaluator, monkeypatch):
    monkeypatch.setitem(factory.get_registry(), "fusion", factory.builtin["msp"])
    assert type(create_evaluator("replica_fusion").postprocessor.base) is factory.builtin["msp"]


def test_evaluator_rejects_unrecorded_preprocessing(create_evaluator, net):
    net.training_record["normalisation"]["std"] = [0.5] * 3
    with pytest.raises(UserError, match="was trained at 32 px"):
        create_evaluator("msp")


@pytest.mark.slow
def test_readme_example_runs(net, data_root, tmp_path, monkeypatch, capsys):
    [example] = [code for language, code in read_code_blocks("README.md") if language == "python"]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data_root, "data")
    exec(example, {"net": net.cuda()})
    assert "farood" in capsys.readouterr().out
