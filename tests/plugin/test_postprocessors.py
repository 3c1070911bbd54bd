"""The postprocessor classes, which need no OpenOOD."""

import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_ood import detector as pytorch_ood
from support import create_toy_loaders
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.models import ResNet18_Weights

from openood_replicas import CODPostprocessor, ReplicaMedian, UserError
from openood_replicas.config.postprocessors import find_section
from openood_replicas.data.preprocessing import Normalization
from openood_replicas.detectors.base import DETECTORS
from openood_replicas.plugin.loaders import find_normalization
from openood_replicas.plugin.postprocessors import DetectorPostprocessor, configure_method
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler

CIFAR_STATISTICS = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2470, 0.2435, 0.2616)}
SETUP_CALLS = []  # `net.training` and the training images of each GradientPostprocessor.setup


class GradientPostprocessor:
    """Needs gradients, a contiguous leaf and two images; gives a column that keeps its graph."""

    def setup(self, net, id_loaders, ood_loaders):
        SETUP_CALLS.append(
            (net.training, torch.cat([batch["data"] for batch in id_loaders["train"]]))
        )

    def postprocess(self, net, data):
        data.requires_grad = True
        logits = net(data.view(len(data), -1).view_as(data)).squeeze()
        logits.amax(1).sum().backward(retain_graph=True)
        return logits.argmax(1), logits.logsumexp(1, keepdim=True) + 0 * data.grad.sum()


class ClippedEnergy:
    """An OpenOOD-style postprocessor that reads features and has a sweep."""

    APS_mode, setup_flag, call_counts = True, False, Counter()

    def __init__(self):
        self.args_dict, self.limits = {"quantile_list": [0.5, 0.9]}, {"maximum": 1e9}

    def setup(self, net, id_loaders, ood_loaders):
        if not self.setup_flag:
            batches = (batch["data"].float() for batch in id_loaders["train"])
            self.train_features = torch.cat(
                [net(data, return_feature=True)[1].detach() for data in batches]
            )
            self.setup_flag = True

    def set_hyperparam(self, values):
        self.call_counts[values[0]] += 1
        self.limits["maximum"] = self.train_features.quantile(values[0])

    def postprocess(self, net, data):
        logits, features = net(data, return_feature=True)
        return logits.argmax(1), net.fc(features.clamp(max=self.limits["maximum"])).logsumexp(1)


def create_clean_postprocessor(name):
    section = find_section(name, []) | {"APS_mode": False, "replica_args": {"precision": "fp32"}}
    return DetectorPostprocessor(configure_method(name, section))


def compute_energy(net, images):
    return net(images).logsumexp(1)


@pytest.fixture(scope="module")
def loaders(data_root):
    return create_toy_loaders(data_root)


@pytest.fixture
def run_inference(net, loaders):
    def run_inference(postprocessor, loader=loaders["id"]["test"]):
        postprocessor.setup(net, loaders["id"], loaders["ood"])
        return postprocessor.inference(net, loader, progress=False)

    return run_inference


@pytest.mark.parametrize("name", DETECTORS)
def test_builtin_postprocessor_matches_runner(name, run_inference, run):
    base = create_clean_postprocessor(name)
    expected = run(postprocessor=f"replica_{name}", replicas=2, ood=["tin"]).runs[0]
    for postprocessor, result in zip((base, ReplicaMedian(base, 2)), expected, strict=True):
        pred, actual, label = run_inference(postprocessor)
        np.testing.assert_allclose(actual, result.sets["test"].conf, rtol=1e-3, atol=1e-3)
        assert (pred == result.sets["test"].pred).all() and (
            label == result.sets["test"].label
        ).all()


@pytest.mark.parametrize("kind", ["postprocessor", "two arguments", "one argument", "pytorch-ood"])
@pytest.mark.parametrize(("batch_size", "worker_count"), [(1, 0), (13, 2)])
def test_replica_median_of_custom_base_matches_runner(
    kind, batch_size, worker_count, run_inference, net, run, loaders
):
    bases = {
        "postprocessor": GradientPostprocessor(),
        "two arguments": compute_energy,
        "one argument": partial(compute_energy, net),
        "pytorch-ood": pytorch_ood.EnergyBased(net),
    }
    loader = DataLoader(loaders["id"]["test"].dataset, batch_size, num_workers=worker_count)
    with torch.no_grad():
        actual = run_inference(ReplicaMedian(bases[kind], 2, precision="fp32"), loader)[1]
    expected = run(postprocessor="replica_ebo", replicas=2, ood=["tin"]).runs[0][1]
    np.testing.assert_allclose(actual, expected.sets["test"].conf, atol=1e-4)


def test_replica_median_passes_head_to_function(run_inference):
    def compute_max_logit(features, weight, bias):
        return (features @ weight.T + bias).amax(1)

    actual = run_inference(ReplicaMedian(compute_max_logit, 2))[1]
    expected = run_inference(ReplicaMedian("mls", 2, precision="fp32"))[1]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("bank", ["clean", "augmented"])
def test_replica_median_bank_matches_runner(bank, run_inference, run):
    base = create_clean_postprocessor("knn")
    expected = run(postprocessor="replica_knn", replicas=2, ood=["tin"], bank=bank).runs[0][1]
    actual = run_inference(ReplicaMedian(base, 2, bank=bank))[1]
    np.testing.assert_allclose(actual, expected.sets["test"].conf, atol=1e-5)


def test_replica_median_fits_pytorch_ood_detector(run_inference, net, run):
    base = pytorch_ood.KNN(lambda images: net(images, True)[1])
    actual = run_inference(ReplicaMedian(base, 1, augment="identity"))[1]
    expected = run(postprocessor="knn", ood=["tin"]).runs[0][0].sets["test"].conf
    np.testing.assert_allclose(-(actual**2), expected, atol=1e-4)


@pytest.mark.parametrize(("ood_key", "clean_key"), [("near", "data"), ("nearood", "data_aux")])
def test_setup_uses_eval_mode_and_clean_images(net, ood_key, clean_key):
    samples = [
        {"data": torch.rand(3, 4, 4), "data_aux": torch.rand(3, 4, 4), "label": 0} for _ in range(9)
    ]
    train = DataLoader(samples, 4, shuffle=True, drop_last=True)
    postprocessor = ReplicaMedian(GradientPostprocessor(), bank="clean", **CIFAR_STATISTICS)
    postprocessor.setup(net.train(), {"train": train}, {ood_key: {}})
    training, images = SETUP_CALLS[-1]
    assert not training and torch.equal(images, torch.stack([s[clean_key] for s in samples]))


def test_normalization_comes_from_transform_or_arguments(net, loaders):
    normalize = transforms.Normalize(**CIFAR_STATISTICS)
    assert find_normalization(
        transforms.Compose([transforms.ToTensor(), normalize])
    ) == Normalization(**CIFAR_STATISTICS)
    assert find_normalization(ResNet18_Weights.DEFAULT.transforms()).std == (0.229, 0.224, 0.225)
    assert find_normalization(transforms.Compose([normalize, lambda x: 2 * x])) is None
    batch = next(iter(loaders["id"]["test"]))
    with pytest.raises(UserError, match="Pass mean= and std="):
        ReplicaMedian(compute_energy).setup(net, {"train": [batch]}, {})
    with pytest.raises(UserError, match="not normalized with"):
        ReplicaMedian(compute_energy, mean=[0.5], std=[0.5]).postprocess(net, batch["data"])


def test_replica_median_rejects_mean_without_std():
    with pytest.raises(UserError, match="both mean and std"):
        ReplicaMedian("ebo", mean=[0.5])


def test_setup_sweep_matches_runner(run_inference, net, run, loaders):
    postprocessor = ReplicaMedian("knn", 2, augment=["crop", "crop_flip"], precision="fp32")
    actual = run_inference(postprocessor)[1]
    options = {"replicas": 2, "ood": ["tin"], "sweep": True, "augment": ["crop", "crop_flip"]}
    expected = run(postprocessor="replica_knn", **options).runs[0][1]
    assert postprocessor.hyperparam_search_done
    assert postprocessor.get_hyperparam() == [expected.settings["hyperparameters"]["K"]]
    np.testing.assert_allclose(actual, expected.sets["test"].conf, atol=1e-5)
    postprocessor.set_hyperparam([240])
    assert (postprocessor.inference(net, loaders["id"]["test"])[1] < actual).all()


@torch.no_grad()
def test_replay_applies_each_swept_value_once(run_inference, net, loaders):
    ClippedEnergy.call_counts.clear()
    postprocessor = ReplicaMedian(ClippedEnergy(), 3, reduce="features", precision="fp32")
    actual = run_inference(postprocessor)[1]
    assert ClippedEnergy.call_counts == {0.5: 1, 0.9: 1}
    (plain := ClippedEnergy()).setup(net, loaders["id"], {})
    plain.set_hyperparam(postprocessor.get_hyperparam())
    test = loaders["id"]["test"].dataset
    replicas = Sampler(load_recipe("crop"))(test.images.load_pixels(test.resize_crop), range(3))
    mean = (
        sum(net(Normalization(**CIFAR_STATISTICS)(x), return_feature=True)[1] for x in replicas) / 3
    )
    expected = net.fc(mean.clamp(max=plain.limits["maximum"])).logsumexp(1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "error", [OSError("No space left"), MemoryError(), torch.OutOfMemoryError()]
)
def test_replay_propagates_environment_error(run_inference, error):
    class Failing(ClippedEnergy):
        def setup(self, net, *loaders):
            if not hasattr(net, "layer1"):
                raise error

    with pytest.raises(type(error)):
        run_inference(ReplicaMedian(Failing(), 1))


def test_adapter_warns_on_image_fallback(run_inference, caplog):
    run_inference(ReplicaMedian(GradientPostprocessor(), 1))
    assert "GradientPostprocessor needs more than features" in caplog.text


def test_dataparallel_keeps_recorded_recipe(run_inference, net, loaders):
    postprocessor, parallel = ReplicaMedian("ebo", 2), torch.nn.DataParallel(net)
    postprocessor.setup(parallel, loaders["id"], loaders["ood"])
    actual = postprocessor.inference(parallel, loaders["id"]["test"])[1]
    np.testing.assert_array_equal(actual, run_inference(ReplicaMedian("ebo", 2, augment="crop"))[1])


def test_inference_rescores_changed_validation_loader(net, data_root):
    loaders, postprocessor = create_toy_loaders(data_root), ReplicaMedian("knn", 1)
    postprocessor.setup(net, loaders["id"], loaders["ood"])
    val, test = loaders["id"]["val"], loaders["id"]["test"]
    postprocessor.inference(net, val)
    val.dataset.images = test.dataset.images
    np.testing.assert_array_equal(*(postprocessor.inference(net, x)[1] for x in (val, test)))


@pytest.mark.parametrize(
    "create_postprocessor",
    [lambda: ReplicaMedian("cod", 2), lambda: ReplicaMedian(compute_energy, 2)],
)
def test_unpickled_postprocessor_matches_after_setup(
    create_postprocessor, run_inference, net, loaders
):
    expected = run_inference(postprocessor := create_postprocessor())[1]
    loaded = pickle.loads(pickle.dumps(postprocessor))
    with pytest.raises(UserError, match="Call `setup`"):
        loaded.inference(net, loaders["id"]["test"])
    np.testing.assert_array_equal(run_inference(loaded)[1], expected)


@pytest.mark.parametrize(
    "create_postprocessor", [CODPostprocessor, lambda: ReplicaMedian(ClippedEnergy(), 1)]
)
def test_postprocessor_keeps_network_copy_until_next_setup(
    create_postprocessor, run_inference, net, loaders
):
    before = run_inference(postprocessor := create_postprocessor())[1]
    net.layer3.register_forward_hook(lambda *call: 2 * call[2])
    np.testing.assert_array_equal(postprocessor.inference(net, loaders["id"]["test"])[1], before)
    after = run_inference(postprocessor)[1]
    assert not np.allclose(after, before)
    np.testing.assert_array_equal(after, run_inference(create_postprocessor())[1])


def test_cod_accepts_named_layers_of_any_module(run_inference, net, loaders):
    wrapper = torch.nn.Sequential(net)
    postprocessor = CODPostprocessor(layers=["0.layer1", "0.layer2", "0.layer3"], precision="fp32")
    postprocessor.setup(wrapper, loaders["id"], loaders["ood"])
    actual = postprocessor.inference(wrapper, loaders["id"]["test"])[1]
    np.testing.assert_allclose(
        actual, run_inference(CODPostprocessor(precision="fp32"))[1], rtol=1e-4
    )


def test_custom_preprocessor_sets_normalization_and_bank(net, data_root, run):
    loaders, postprocessor = (
        create_toy_loaders(data_root),
        ReplicaMedian("mds", 2, precision="fp32"),
    )
    postprocessor.setup(net, loaders["id"], loaders["ood"])
    steps = [transforms.Resize(32), transforms.ToTensor(), transforms.Normalize(0.4, 0.3)]
    for loader in loaders["id"].values():
        loader.dataset.preprocessor = transforms.Compose(steps)
    postprocessor.setup(net, loaders["id"], {})
    expected = run(postprocessor="replica_mds", replicas=2, mean=0.4, std=0.3, ood=["tin"]).runs[0][
        1
    ]
    actual = postprocessor.inference(net, loaders["id"]["test"])[1]
    np.testing.assert_allclose(actual, expected.sets["test"].conf, rtol=1e-3)
