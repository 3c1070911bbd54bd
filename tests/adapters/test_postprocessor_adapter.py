"""Postprocessors that change or hook the network, on replayed outputs."""

import numpy as np
import pytest
import torch
from feature_sets import compute_scores, create_feature_sets
from scipy.special import logsumexp
from support import concatenate_scores

from openood_replicas import ReplicaMedian

WEIGHT = np.random.default_rng(0).normal(size=(4, 12)).astype(np.float32)


class PrunedHead:
    def setup(self, net, id_loader_dict, ood_loader_dict):
        net.get_fc_layer().weight.data[:, 2:] = 0

    def postprocess(self, net, data):
        return net(data).argmax(1), net(data).logsumexp(1)


def compute_energy(features, weight, bias):
    return (features @ weight.T + bias).logsumexp(1)


def compute_clipped_energy(net, images, clip=0.3):
    with net.fc.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(max=clip)):
        return net(images).logsumexp(1)


class OptionalStageScaling:
    """Any `scale` but 1 needs the network's stages, which a replay lacks."""

    APS_mode, scale = True, 1

    def __init__(self, scales):
        self.args_dict = {"scale_list": scales}

    def setup(self, net, id_loader_dict, ood_loader_dict):
        pass

    def set_hyperparam(self, values):
        [self.scale] = values

    @torch.no_grad()
    def postprocess(self, net, data):
        stage = getattr(net, "layer3", torch.nn.Identity())
        with stage.register_forward_hook(lambda _, inputs, output: self.scale * output):
            logits = net(data)
        return logits.argmax(1), logits.logsumexp(1)


@pytest.fixture
def sets():
    """Features, with a head and the logits that it gives."""
    sets = create_feature_sets("features", "labels")
    for arrays in sets.values():
        arrays["logits"] = arrays["features"] @ WEIGHT.T
    return sets | {"head": {"weight": WEIGHT}}


@pytest.mark.parametrize(
    ("method", "transform"),
    [
        (PrunedHead, lambda features: features * (np.arange(12) < 2)),
        (compute_clipped_energy, lambda features: np.minimum(features, 0.3)),
    ],
)
def test_replay_applies_change_to_head(method, transform, sets):
    features = np.concatenate([sets[name]["features"] for name in ("test", "far/noise")])
    expected = logsumexp(transform(features) @ WEIGHT.T, axis=1)
    np.testing.assert_allclose(compute_scores(sets, method), expected, atol=1e-4)


@pytest.mark.parametrize("method", ["ebo", compute_energy])
def test_change_to_head_does_not_reach_other_methods(method, sets):
    for name in sets.keys() - {"head"}:
        del sets[name]["logits"]
    expected = compute_scores(sets, method)
    np.testing.assert_array_equal(compute_scores(sets, [PrunedHead, method]), expected)


def test_replay_is_checked_for_each_swept_value(run):
    [[result]] = run(postprocessor=OptionalStageScaling([1, 0.2]), sweep=True, ood=["tin"]).runs
    first, second = (candidate["val_AUROC"] for candidate in result.sweep)
    assert first != second


def test_replay_is_checked_for_value_from_set_hyperparam(run):
    actual = ReplicaMedian(OptionalStageScaling([1]), 2)
    actual.APS_mode = False
    actual.set_hyperparam([0.2])
    expected = ReplicaMedian(OptionalStageScaling([0.2]), 2)
    [results] = run(postprocessor=[actual, expected], sweep=True, ood=["tin"]).runs
    np.testing.assert_array_equal(*map(concatenate_scores, results[1::2]))


@pytest.mark.parametrize("module", [__name__, "openood.postprocessors.fork"])
def test_postprocessor_that_rejects_replayed_batch_gets_images(module, run):
    class TypeChecked:
        __module__ = module

        def setup(self, net, id_loader_dict, ood_loader_dict):
            pass

        def postprocess(self, net, data):
            if not torch.is_tensor(data):
                raise ValueError("data must be a tensor")
            return net(data).argmax(1), net(data).amax(1)

    [results] = run(postprocessor=[TypeChecked(), "mls"], ood=["tin"]).runs
    np.testing.assert_allclose(*map(concatenate_scores, results), atol=1e-4)
