"""The `openood-replicas` command. Each subcommand parses, calls and prints.

Modules import torch only inside `run_*`, so that help and mistyped flags are answered at once.
"""

import io
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .. import __version__
from ..errors import UserError
from ..introspection import is_from_user_code
from . import audit, deploy, doctor, evaluate, report, tools, train
from .parser import Parser

# The function that adds a command's flags, and the one that runs it, whose docstring is its help.
_COMMANDS: dict[str, tuple[Callable[..., None] | None, Callable[..., Any]]] = {
    "eval": (evaluate.add_eval_flags, evaluate.run_eval),
    "train": (train.add_train_flags, train.run_train),
    "audit": (audit.add_audit_flags, audit.run_audit),
    **deploy.COMMANDS,
    "extract": (evaluate.add_extract_flags, evaluate.run_extract),
    "suite": (evaluate.add_suite_flags, evaluate.run_suite),
    "report": (report.add_report_flags, report.run_report),
    "reproduce": (train.add_reproduce_flags, train.run_reproduce),
    "openood": (tools.add_openood_flags, tools.run_openood),
    "list": (None, tools.run_list),
    "doctor": (doctor.add_doctor_flags, doctor.run_doctor),
    "cache": (tools.add_cache_flags, tools.run_cache),
}


def build_parser() -> Parser:
    """Return the parser of all commands."""
    parser = Parser(prog="openood-replicas", description="OOD detection with augmented replicas.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, run_command) in _COMMANDS.items():
        help_text = run_command.__doc__
        command = commands.add_parser(name, help=help_text, description=help_text)
        command.set_defaults(run_command=run_command)
        if add_flags:
            add_flags(command)
    return parser


@contextmanager
def _handle_exit_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that temporary files are removed."""
    signals = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) is signal.SIG_DFL  # nohup ignores SIGHUP
        and threading.current_thread() is threading.main_thread()
    ]

    def raise_exit(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a cluster and torchrun may each send one
        raise SystemExit(128 + number)

    for number in signals:
        signal.signal(number, raise_exit)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, and return the exit status."""
    flags = build_parser().parse_options(arguments)
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file name keeps its own bytes
    try:
        with _handle_exit_signals():
            return flags.run_command(flags) or 0
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and is_from_user_code(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from the cached work.", file=sys.stderr)
        return 130
