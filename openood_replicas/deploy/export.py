"""Export of a saved detector as one graph from pixels to verdicts, traced from the scoring code."""

import io
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.extractor import FeatureExtractor
from ..backbones.model import Model
from ..data.images import ImageSet
from ..data.preprocessing import ResizeCrop
from ..detectors.base import Outputs
from ..engine.scoring import compute_device_scores
from ..engine.views import Views
from ..errors import UserError, get_first_line, validate_choices
from ..files import check_outputs, write_output
from ..names import MAX_REPLICAS
from ..replicas.sampler import Sampler
from .batch import check_pixel_range, open_batch
from .calibration import compute_p_values, compute_scales
from .detector import CalibratedDetector
from .scorer import create_reference_image

FORMAT_VERSION = 1
OUTPUT_NAMES = ("score", "p_value", "is_ood", "logits")
_METADATA_KEY = "openood_replicas"
# Relative. A recipe that interpolates may round a few replica pixels differently in each runtime.
_TOLERANCE = 2e-3
_THUMBNAIL_COUNT, _CHECK_BATCH_SIZE = 16, 8

GraphFunction = Callable[[Tensor], Sequence[Tensor]]


class _TracedBackbone(nn.Module):
    """A `Backbone` without the batching, threads and checks that a graph cannot contain."""

    key = None

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.normalization = model.normalization
        self.extractor = FeatureExtractor(model.network, model.layers)
        self.network = self.extractor.network.float()

    def forward(self, inputs: Tensor) -> Outputs:
        return Outputs.from_tensors(self.extractor(inputs))

    def create_views(self, pixels: Tensor) -> Views:
        return _TracedViews(self, self.normalization, pixels)


class _TracedViews(Views):
    """Views whose forward passes depend on neither the batch size nor the memory layout."""

    replicas_per_call = MAX_REPLICAS

    def get_pixels(self, sampler: Sampler | None = None, indices: Sequence[int] = (0,)) -> Tensor:
        return super().get_pixels(sampler, indices).contiguous()


class _DetectorGraph(nn.Module):
    """Maps uint8 `pixels` (N, 3, H, W) to the outputs of `OUTPUT_NAMES`."""

    def __init__(self, detector: CalibratedDetector) -> None:
        super().__init__()
        self.scorer, self.backbone = detector.scorer, _TracedBackbone(detector.scorer.model)
        extra_model = detector.scorer.model.extra
        self.extra_backbone = _TracedBackbone(extra_model) if extra_model else None
        self.calibration = nn.Buffer(detector.calibration)
        self.rate = nn.Buffer(torch.tensor(detector.false_alarm_rate, dtype=torch.float64))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        views = self.backbone.create_views(pixels)
        if self.extra_backbone:
            views.extra = self.extra_backbone.create_views(pixels)
        scores = compute_device_scores(views, [self.scorer.candidate])[0].double()
        p_values = compute_p_values(scores, self.calibration)
        return scores, p_values, p_values <= self.rate, views.clean.logits


def export_detector(detector: CalibratedDetector, path: Path, images: Any = None) -> list[str]:
    """Write the graph to `path` if it agrees with `detector` on `images`, and return a report.

    `detector` must be on the CPU, in fp32. The default `images` are its thumbnails and a pattern.
    """
    validate_choices("suffix of --output", [path.suffix], _ENCODERS)
    if path.suffix == ".onnx" and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise UserError("An .onnx file needs the onnx extra: pip install 'openood-replicas[onnx]'.")
    _check_exportable(detector)
    check_outputs(path)
    image_set, resize_crop = _open_check_images(detector, images), detector.scorer.model.resize_crop
    metadata: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "detector": repr(detector),
        "classes": detector.classes,
        "false_alarm_rate": detector.false_alarm_rate,
        "preprocessing": format_preprocessing(resize_crop),
    }
    try:
        content, run_graph = _ENCODERS[path.suffix](_trace_graph(detector), json.dumps(metadata))
    except Exception as error:  # The tracer, the converter and the runtime share no error class.
        raise UserError(
            f"Cannot export {detector.scorer.candidate.detector.name} on "
            f"{detector.scorer.model.arch} as {path.suffix}.\n"
            f"{get_first_line(error.__cause__ or error)}."
        ) from error
    comparison = _compare_outputs(detector, run_graph, image_set)
    write_output(path, content)
    return [f"{path}: {detector}", comparison, metadata["preprocessing"]]


def _check_exportable(detector: CalibratedDetector) -> None:
    """Raise for the parts of `detector` whose computation depends on the values in a batch."""
    candidate = detector.scorer.candidate
    if detector.scorer.stopping_rule:
        raise UserError(
            "Early stopping cannot be exported, since a graph scores a fixed number of replicas. "
            "Fit without --early-stop."
        )
    recipe = candidate.spec.sampler.recipe
    if candidate.spec.count and any("augmix" in step for step in recipe.to_dict()["steps"]):
        raise UserError(
            f"The augmix step of the recipe {recipe.name} cannot be exported. "
            "Fit with another --augment."
        )
    if (search := getattr(candidate.detector, "search", "torch")) != "torch":
        raise UserError(
            f"{candidate.detector.name} with search={search} cannot be exported. "
            "Fit with search=torch."
        )


def _open_check_images(detector: CalibratedDetector, images: Any) -> ImageSet:
    resize_crop = detector.scorer.model.resize_crop
    if images is not None:
        check_pixel_range(image_set := open_batch(images), resize_crop)
        return image_set
    pattern = create_reference_image(resize_crop.image_size)[0]
    images = [pattern, 255 - pattern, pattern // 4]
    if references := detector.reference_images:
        step = max(1, len(references.names) // _THUMBNAIL_COUNT)
        images += map(references.get_jpeg, range(0, len(references.names), step))
    return open_batch(images)


def _trace_graph(detector: CalibratedDetector) -> torch.export.ExportedProgram:
    graph = _DetectorGraph(detector).eval().requires_grad_(False)
    # A batch size of 1 would be traced as a constant.
    pixels = create_reference_image(detector.scorer.model.resize_crop.image_size).repeat(2, 1, 1, 1)
    graph(pixels)  # finds the head, and caches the constants as real tensors
    return torch.export.export(graph, (pixels,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])


def _encode_onnx(
    program: torch.export.ExportedProgram, metadata: str
) -> tuple[bytes, GraphFunction]:
    import onnxruntime

    converted: Any = torch.onnx.export(program, output_names=OUTPUT_NAMES, verbose=False)
    converted.rename_axes({converted.model.graph.inputs[0].shape[0]: "batch"})
    converted.model.metadata_props[_METADATA_KEY] = metadata
    for node in converted.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run_graph(pixels: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, session.run(OUTPUT_NAMES, {"pixels": pixels.numpy()})))

    return content, run_graph


def _encode_pt2(
    program: torch.export.ExportedProgram, metadata: str
) -> tuple[bytes, GraphFunction]:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={_METADATA_KEY: metadata})
    content = buffer.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


# Each returns the file's content, and a function that runs that content.
_ENCODERS = {".onnx": _encode_onnx, ".pt2": _encode_pt2}


def _compare_outputs(
    detector: CalibratedDetector, run_graph: GraphFunction, images: ImageSet
) -> str:
    """Raise if `run_graph` differs from `detector` on `images`, or else describe the difference."""
    verdicts, calibration = detector(images), detector.calibration
    batches = [
        run_graph(batch.contiguous())
        for pixels in detector.scorer.iter_pixels(images, "checking the graph")
        for batch in (pixels[:1], *pixels[1:].split(_CHECK_BATCH_SIZE))
        if len(batch)
    ]
    scores, p_values, is_ood, logits = map(torch.cat, zip(*batches, strict=True))
    expected_scores = torch.tensor([verdict.score for verdict in verdicts], dtype=torch.float64)
    expected_logits = torch.tensor([verdict.logits for verdict in verdicts])
    score_errors, logit_errors = (scores - expected_scores).abs(), (logits - expected_logits).abs()
    # A score that is within the tolerance may still cross a calibration score.
    expected_p_values = compute_p_values(scores, calibration)
    matches = [
        score_errors <= _TOLERANCE * compute_scales(expected_scores, calibration),
        torch.isclose(p_values, expected_p_values),
        is_ood == (expected_p_values <= detector.false_alarm_rate),
        logit_errors.amax(1) <= _TOLERANCE * expected_logits.abs().max(),
    ]
    differences = f"{score_errors.max():.1e} in score and {logit_errors.max():.1e} in logits"
    for name, is_match in zip(OUTPUT_NAMES, matches, strict=True):
        if not is_match.all():
            raise UserError(
                f"The graph's {name} differs from that of `score` on {int((~is_match).sum())} of "
                f"{len(images)} images, so nothing was written.\n"
                f"The largest differences are {differences}."
            )
    changed_count = int((is_ood != torch.tensor([verdict.is_ood for verdict in verdicts])).sum())
    return (
        f"On {len(images)} images, it differs from `score --precision fp32` by at most "
        f"{differences}, and in {changed_count} verdicts."
    )


def format_preprocessing(resize_crop: ResizeCrop) -> str:
    """Return the steps from an image file to the graph's input."""
    steps = ["apply the EXIF orientation"] if resize_crop.exif else []
    if resize_crop.pixel_range:
        low, high = resize_crop.pixel_range
        steps.append(f"scale pixels of more than 8 bits from [{low:g}, {high:g}] to [0, 255]")
    steps.append("convert to RGB")
    sides, size = "both sides" if resize_crop.squash else "the short side", resize_crop.image_size
    source_size = resize_crop.source_size
    for resized, cropped in ((source_size, source_size), (resize_crop.pre_size, size)):
        if resized:
            steps.append(f"resize {sides} to {resized} px")
            if resized != cropped or not resize_crop.squash:
                steps[-1] += f" and center-crop to {cropped} px"
    return (
        f"The input `pixels` is uint8 (N, 3, {size}, {size}), not normalized. With Pillow and its "
        f"{resize_crop.interpolation} filter: {'; '.join(steps)}."
    )
