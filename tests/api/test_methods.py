"""Hyperparameters from `--set` and YAML."""

import shutil

import pytest
from support import concatenate_scores, create_config

from openood_replicas import UserError
from openood_replicas.adapters.factory import create_detector
from openood_replicas.api.methods import resolve_methods
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY


def test_explicit_hyperparameters_are_recorded_and_not_swept(tmp_path):
    def resolve_knn(**options):
        config = create_config(postprocessor="replica_knn", config_root=tmp_path, **options)
        [method], _ = resolve_methods(config)
        return method.explicit_keys, create_detector("knn", method.section, None)[1]

    (path := tmp_path / "postprocessors/knn.yml").parent.mkdir()
    shutil.copy(CONFIG_DIRECTORY / "postprocessors/knn.yml", path)
    assert resolve_knn()[0] == set()
    assert resolve_knn(set=["knn.K=50"]) == ({"K"}, {})
    assert resolve_knn(set=["knn.K_list=[1,2]"]) == ({"K"}, {"K": [1, 2]})
    path.write_text("postprocessor: {APS_mode: true, postprocessor_sweep: {K_list: [3, 4]}}")
    assert resolve_knn(set={"knn.alpha": 0.5}) == ({"K", "alpha"}, {"K": [3, 4]})


def test_swept_value_needs_sweep():
    with pytest.raises(UserError, match="Remove --no-sweep"):
        resolve_methods(create_config(postprocessor="knn", set=["knn.K_list=[1,2]"], sweep=False))


@pytest.mark.openood
def test_set_configures_openood_method(run):
    [[gen]] = run(postprocessor="gen", set=["gen.M=3"], sweep=True, ood=["tin"]).runs
    assert {candidate["hyperparameters"]["M"] for candidate in gen.sweep} == {3}
    values = {f"gen.{key}": value for key, value in gen.settings["hyperparameters"].items()}
    [[fixed]] = run(postprocessor="gen", set=values, sweep=True, ood=["tin"]).runs
    assert not fixed.sweep and (concatenate_scores(fixed) == concatenate_scores(gen)).all()
    with pytest.raises(UserError, match="hyperparameter of gen"):
        run(postprocessor="gen", set=["gen.N=3"])
