"""On a real GPU, every front end gives the CPU's scores. `doctor --gpu` runs this file."""

import numpy as np
import pytest
import torch
from released import toy
from released.toy import RELEASED_DIRECTORY
from support import concatenate_scores

from openood_replicas import load_detector
from openood_replicas.config.yaml_files import list_builtin_configs
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler

pytestmark = pytest.mark.cuda
JOB = {"postprocessor": ["replica_knn", "replica_cod"], "replicas": 2, "ood": ["tin"]}


@pytest.mark.parametrize("recipe", ["crop_flip_pixel", "flip_rotate_augmix", "tissue"])
def test_gpu_scores_match_cpu(run, recipe):
    job = JOB | {"augment": recipe}
    for actual, expected in zip(run(**job, device="cuda").runs[0], run(**job).runs[0], strict=True):
        np.testing.assert_allclose(
            concatenate_scores(actual), concatenate_scores(expected), rtol=0.02, atol=0.02
        )


@pytest.mark.parametrize("recipe", list_builtin_configs("recipes"))
def test_gpu_replica_does_not_depend_on_batch(recipe):
    sampler, pixels = Sampler(load_recipe(recipe)), toy.create_small_images().cuda()
    individual = [sampler(image[None], [2])[0, 0] for image in pixels]
    assert torch.stack(individual).equal(sampler(pixels, range(4))[2])


@pytest.mark.parametrize(
    "path", sorted(RELEASED_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_gpu_released_detector_matches_cpu(path):
    images = list(toy.create_queries().values())
    actual, expected = (load_detector(path, device)(images) for device in ("cuda", "cpu"))
    assert [v.score for v in actual] == pytest.approx([v.score for v in expected], 2e-4, 2e-5)
    assert [v.p_value for v in actual] == [v.p_value for v in expected]
