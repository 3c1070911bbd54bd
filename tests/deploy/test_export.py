"""The graph of `export`, run in ONNX Runtime and by `torch.export`."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from openood_replicas import UserError, load_detector
from openood_replicas.backbones.extra import assemble_extra_model
from openood_replicas.cli import main
from openood_replicas.data.preprocessing import ResizeCrop
from openood_replicas.deploy import export
from openood_replicas.deploy.calibration import StoppingRule
from openood_replicas.detectors.cod import FeatureNorm
from openood_replicas.detectors.logits import Energy
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler
from openood_replicas.replicas.steps import STEPS


def create_network(num_classes=10):
    """Return a network of few layers, since tracing takes time for each."""
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16)]
    return nn.Sequential(*layers, nn.Linear(16, num_classes))


@pytest.fixture
def fit_small_detector(fit_toy_detector):
    torch.manual_seed(0)
    options = {"checkpoint": None, "size": 8, "replicas": 2, "device": "cpu", "allow_chance": True}
    return partial(fit_toy_detector, network=create_network(), layers=["1"], **options)


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime")


@pytest.fixture
def detector(toy_detector_path):
    return load_detector(toy_detector_path, "cpu")


@pytest.fixture(scope="module")
def pixels(image_paths):
    images = np.stack([Image.open(path) for path in image_paths[:20]]).transpose(0, 3, 1, 2)
    return np.concatenate([images, 255 - images[:5]]).copy()


def assert_matches_verdicts(outputs, verdicts):
    scores, p_values, is_ood, logits = outputs
    np.testing.assert_allclose(scores, [v.score for v in verdicts], rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(logits, [v.logits for v in verdicts], atol=1e-4)
    assert p_values.tolist() == pytest.approx([v.p_value for v in verdicts])
    assert is_ood.tolist() == [v.is_ood for v in verdicts]


@pytest.mark.slow
def test_export_command_writes_onnx_graph_with_every_step(
    fit_small_detector, pixels, tmp_path, onnxruntime, capsys
):
    steps = [{"pixels": {"count": 1}}, *sorted(STEPS.keys() - {"augmix", "pixels"})]
    detector = fit_small_detector(augment={"steps": steps})
    # A rate that equals a p-value, which must be flagged.
    detector.false_alarm_rate = min(v.p_value for v in detector(pixels) if v.p_value > 0.1)
    detector.save(detector_path := tmp_path / "d.safetensors")
    path, arch = tmp_path / "d.onnx", f"{__name__}:create_network"
    assert not main(["export", str(detector_path), "--arch", arch, "-o", str(path)])
    session = onnxruntime.InferenceSession(path)
    [graph_input] = session.get_inputs()
    assert (graph_input.name, graph_input.type) == ("pixels", "tensor(uint8)")
    assert graph_input.shape == ["batch", 3, 8, 8]
    assert [x.name for x in session.get_outputs()] == ["score", "p_value", "is_ood", "logits"]
    for batch in (pixels, pixels[:1]):
        assert_matches_verdicts(session.run(None, {"pixels": batch}), detector(batch))
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["openood_replicas"])
    assert metadata["classes"] == detector.classes
    assert metadata["preprocessing"] in capsys.readouterr().out


def test_export_writes_pt2_graph(fit_small_detector, pixels, tmp_path):
    detector = fit_small_detector("replica_knn", augment="flip")
    export.export_detector(detector, path := tmp_path / "d.pt2")
    actual = torch.export.load(path).module()(torch.from_numpy(pixels))
    assert_matches_verdicts(actual, detector(pixels))


def test_export_includes_extra_backbone_and_known_bad_term(fit_small_detector, pixels, tmp_path):
    detector = fit_small_detector("ebo", replicas=None)
    scorer = detector.scorer
    record = {"arch": "extra", "input_size": 12, "normalisation": {"mean": 0.2, "std": 1}}
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 16), nn.Linear(16, 10))
    model = replace(scorer.model, extra=assemble_extra_model(network, record, scorer.model, 10))
    candidate = replace(scorer.candidate, extra_detector=FeatureNorm(), known_bad_detector=Energy())
    detector.scorer = replace(scorer, model=model, candidate=candidate)
    export.export_detector(detector, path := tmp_path / "d.pt2")
    verdicts = detector(pixels)
    is_bounded = {verdict.contributions["known_bad"] < 0 for verdict in verdicts}
    assert is_bounded == {False, True}
    assert_matches_verdicts(torch.export.load(path).module()(torch.from_numpy(pixels)), verdicts)


@pytest.mark.parametrize("output_index", range(4))
def test_export_writes_nothing_if_an_output_differs(output_index, detector, tmp_path, monkeypatch):
    def run_wrong_graph(pixels):
        outputs = list(export._DetectorGraph(detector).requires_grad_(False)(pixels))
        output = outputs[output_index]
        outputs[output_index] = ~output if output.dtype == torch.bool else output * 1.02
        return outputs

    monkeypatch.setattr(export, "_trace_graph", lambda _: None)
    monkeypatch.setitem(export._ENCODERS, ".pt2", lambda *_: (b"", run_wrong_graph))
    with pytest.raises(UserError, match=f"graph's {export.OUTPUT_NAMES[output_index]} differs"):
        export.export_detector(detector, tmp_path / "d.pt2")
    assert not list(tmp_path.iterdir())


def test_export_names_unsupported_parts(detector, toy_detector_path, tmp_path, fails):
    assert ".onnx" in fails("export", toy_detector_path, "-o", tmp_path / "d.pb")
    candidate = detector.scorer.candidate
    spec = replace(candidate.spec, sampler=Sampler(load_recipe("flip_rotate_augmix")))
    detector.scorer.candidate = replace(candidate, spec=spec)
    with pytest.raises(UserError, match="augmix step of the recipe flip_rotate_augmix"):
        export.export_detector(detector, tmp_path / "d.pt2")
    detector.scorer.stopping_rule = StoppingRule(0, [1])
    with pytest.raises(UserError, match="without --early-stop"):
        export.export_detector(detector, tmp_path / "d.pt2")


def test_export_names_network_that_cannot_be_traced(fit_small_detector, tmp_path):
    detector = fit_small_detector("ebo", replicas=None)
    detector.scorer.model.network.register_forward_pre_hook(lambda _, x: x[0][: len(x[0])])
    with pytest.raises(UserError, match=r"Cannot export ebo on \w+ as .pt2"):
        export.export_detector(detector, tmp_path / "d.pt2")


def test_format_preprocessing_lists_both_resizes():
    actual = export.format_preprocessing(ResizeCrop(128, 112, "bicubic", source_size=28))
    assert "(N, 3, 112, 112)" in actual and "bicubic" in actual
    assert actual.index("short side to 28 px") < actual.index("128 px and center-crop to 112 px")
