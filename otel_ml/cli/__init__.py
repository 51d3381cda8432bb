"""The `otel-ml` command. Each subcommand is a module whose `register` adds its parser and sets `handler`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from otel_ml._faults import printable
from otel_ml._version import __version__
from otel_ml.cli import check, compare, doctor, export, replay, report, run, show, terminal
from otel_ml.settings import SettingError
from otel_ml.store.errors import RunError

_COMMANDS = (run, show, check, report, compare, export, replay, doctor)
_BAD_INPUT = 2
_INTERRUPTED = 130

_EXAMPLES = """\
examples:
  otel-ml run --out runs/first train.py --epochs 3   record an unchanged script
  otel-ml show runs/first                            time, loss and gradients
  otel-ml check runs/first                           what is wrong with it
  otel-ml report runs/first                          one HTML file to pass on
  otel-ml compare runs/first runs/second             what changed, and got slower
  otel-ml export runs/first --to tensorboard         open it in another tool
  otel-ml doctor                                     check settings and endpoints
"""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return int(arguments.handler(arguments))
    except BrokenPipeError:
        terminal.abandon_output()
        return 0
    except (RunError, SettingError, OSError) as error:
        terminal.say(f"otel-ml: {printable(_reason(error))}", sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="otel-ml",
        description="Record machine-learning runs with OpenTelemetry, and look into them.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"otel-ml {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(subparsers)
    return parser


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
