"""The commands `fit`, `score`, `calibrate` and `export`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.options import FIT_OPTIONS, get_options
from ..errors import UserError
from .parser import add_option_flags, read_config

if TYPE_CHECKING:
    from ..data.images import ImageSet
    from ..deploy.detector import CalibratedDetector


def add_fit_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `fit`."""
    parser.usage = "%(prog)s --id-train DIR --output FILE [options]"
    parser.add_argument(
        "--output", "-o", type=Path, required=True, metavar="FILE", help="A .safetensors file."
    )
    add_option_flags(parser, FIT_OPTIONS)


def run_fit(flags: argparse.Namespace) -> None:
    """Fit a detector on known images, and save it as one file."""
    from ..api.fitting import fit_and_calibrate
    from ..files import check_outputs

    config = read_config(flags)
    check_outputs(flags.output)
    detector = fit_and_calibrate(config)
    detector.save(flags.output)
    print(*detector.report, f"{flags.output}: {detector}", sep="\n")
    if detector.reference_images:
        count = len(detector.reference_images.names)
        print(f"It holds small copies of {count} of your images. --no-pictures leaves them out.")


def _add_file_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("detector", type=Path, help="A file that `fit` saved.")
    add("--arch", metavar="NAME", help="module:factory, if the detector was fitted with one.")


def _add_detector_flags(parser: argparse.ArgumentParser) -> None:
    _add_file_flags(parser)
    add = parser.add_argument
    add(
        "--precision",
        choices=["auto", "fp32"],
        default="auto",
        help="auto is the precision of the calibration if this machine rounds alike, or else fp32.",
    )
    add(
        "--group",
        metavar="PATTERN|CSV",
        help="Each image's slide or patient, as in `fit`. The default is the pattern of `fit`.",
    )
    add_option_flags(parser, get_options("device", "pixel_range"))


def _load_detector(flags: argparse.Namespace) -> CalibratedDetector:
    from ..deploy.detector import load_detector

    return load_detector(
        flags.detector, flags.device, flags.arch, flags.precision, flags.pixel_range
    )


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `score`."""
    _add_detector_flags(parser)
    add = parser.add_argument
    add("images", nargs="+", type=Path, help="Image files, directories, or list, CSV or npz files.")
    add("--output", "-o", type=Path, metavar="FILE", help="A CSV file, in place of stdout.")
    add("--html", type=Path, metavar="FILE", help="An offline page, with the most unusual first.")
    add("--json", type=Path, metavar="FILE", help="The summary of the batch, for monitoring.")
    add("--no-pictures", dest="pictures", action="store_false", help="Omit the page's thumbnails.")
    add(
        "--fdr",
        type=float,
        metavar="RATE",
        help="Limit the expected fraction of false alarms among the flagged images.",
    )


def run_score(flags: argparse.Namespace) -> int:
    """Score images with a saved detector, and write a CSV file or a page of the most unusual."""
    from ..deploy.batch import check_pixel_range, format_crop_notice
    from ..deploy.page import render_page
    from ..files import check_outputs, encode_json, write_output

    check_outputs(flags.output, flags.html, flags.json)
    images, detector = _open_images(flags.images), _load_detector(flags)
    resize_crop = detector.scorer.model.resize_crop
    check_pixel_range(images, resize_crop)
    batch = detector.score_batch(images, flags.fdr, flags.group)
    if flags.output:
        write_output(flags.output, batch.format_csv().encode(errors="surrogateescape"))
        print(f"Wrote {flags.output}.", file=sys.stderr)
    elif not flags.html:
        print(batch.format_csv(), end="", flush=True)
    messages = [batch.summary, batch.shift_notice] if len(images) > 1 else []
    for message in filter(
        None, [*messages, batch.seen_notice, format_crop_notice(images, resize_crop)]
    ):
        print(message, file=sys.stderr)
    if flags.json:
        summary = batch.to_dict() | {"detector": repr(detector)}
        write_output(flags.json, encode_json(summary | {"precision": detector.scorer.precision}))
        print(f"Wrote {flags.json}.", file=sys.stderr)
    if flags.html:
        write_output(flags.html, render_page(detector, batch, flags.pictures))
        print(f"Wrote {flags.html}.", file=sys.stderr)
    if batch.errors:
        message = f"error: {len(batch.errors)} of {len(images)} files could not be read."
        print(message, file=sys.stderr)
    return 1 if batch.errors else 0


def _open_images(paths: list[Path]) -> ImageSet:
    """Return the images of all `paths` as one set."""
    from ..data.images import ImageSet
    from ..deploy.batch import open_batch

    image_sets = [open_batch(path) for path in paths]
    if len(image_sets) == 1:
        return image_sets[0]
    for path, images in zip(paths, image_sets, strict=True):
        if not isinstance(images.source, list):
            raise UserError(f"The images in {path} have no names, so score that file by itself.")
    return ImageSet.from_source(
        [images.source[row] for images in image_sets for row in images.rows]
    )


def add_calibrate_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `calibrate`."""
    _add_detector_flags(parser)
    add = parser.add_argument
    add("images", type=Path, help="Known-good images: a directory, or a list, CSV or npz file.")
    add(
        "--output",
        "-o",
        type=Path,
        metavar="FILE",
        help="The default replaces the detector, after a backup.",
    )
    add("--false-alarm-rate", type=float, metavar="RATE", help="The default is the detector's.")
    add("--allow-shift", action="store_true", help="Accept images of which most are now unusual.")


def run_calibrate(flags: argparse.Namespace) -> None:
    """Set a saved detector's threshold from known-good images of a new source."""
    from ..deploy.storage import encode_detector
    from ..files import check_output_directory, check_outputs, write_output

    detector = _load_detector(flags)
    path = flags.output or flags.detector
    replaces_input = path.resolve() == flags.detector.resolve()
    if replaces_input:
        check_output_directory(path.parent)
    else:
        check_outputs(path)
    detector = detector.calibrate(
        flags.images, flags.false_alarm_rate, flags.group, flags.allow_shift
    )
    if backup_path := write_output(path, encode_detector(detector), keep_previous=replaces_input):
        detector.report.append(f"The old detector is now {backup_path}.")
    print(*detector.report, f"{path}: {detector}", sep="\n")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `export`."""
    _add_file_flags(parser)
    add = parser.add_argument
    add("--output", "-o", type=Path, required=True, metavar="FILE", help="A .onnx or .pt2 file.")
    add(
        "--check-images",
        type=Path,
        metavar="PATH",
        help="The images to compare with `score` on. The default is the detector's thumbnails.",
    )


def run_export(flags: argparse.Namespace) -> None:
    """Write a saved detector as one ONNX or torch.export graph, from pixels to verdicts."""
    from ..deploy.detector import load_detector
    from ..deploy.export import export_detector

    detector = load_detector(flags.detector, "cpu", flags.arch, "fp32")
    print(*export_detector(detector, flags.output, flags.check_images), sep="\n")


COMMANDS = {
    "fit": (add_fit_flags, run_fit),
    "score": (add_score_flags, run_score),
    "calibrate": (add_calibrate_flags, run_calibrate),
    "export": (add_export_flags, run_export),
}
