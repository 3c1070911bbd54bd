"""The command `audit`."""

import argparse
import sys
from pathlib import Path

from ..config.options import AUDIT_OPTIONS
from .parser import add_option_flags, read_config


def add_audit_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `audit`."""
    add = parser.add_argument
    add("images", type=Path, help="A directory, with or without a subdirectory for each class.")
    add("--output", "-o", type=Path, metavar="FILE", help="A CSV file, in place of stdout.")
    add("--html", type=Path, metavar="FILE", help="An offline page with pictures of the findings.")
    add_option_flags(parser, AUDIT_OPTIONS)


def run_audit(flags: argparse.Namespace) -> None:
    """List the outliers, likely label errors and duplicates in a directory of known images."""
    from ..api.directory_audit import audit_images
    from ..files import check_outputs, write_output

    check_outputs(flags.output, flags.html)
    report = audit_images(flags.images, read_config(flags))
    if flags.output:
        write_output(flags.output, report.format_csv().encode(errors="surrogateescape"))
        print(f"Wrote {flags.output}.", file=sys.stderr)
    elif not flags.html:
        print(report.format_csv(), end="", flush=True)
    if flags.html:
        write_output(flags.html, report.render_page())
        print(f"Wrote {flags.html}.", file=sys.stderr)
    print(report, file=sys.stderr)
