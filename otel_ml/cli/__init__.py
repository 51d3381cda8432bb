"""The `otel-ml` command.

Each command is a module whose `register` adds its parser. It imports what it needs only when it runs, so
that `--help` and `run` start quickly. The larger ones keep their parts in a folder: `show` in `showing/`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from otel_ml._version import __version__
from otel_ml.cli import check, compare, doctor, export, replay, report, run, show, terminal
from otel_ml.cli.arguments import BAD_INPUT, Parser, suggestion
from otel_ml.settings import SettingError
from otel_ml.store.errors import RunError

_COMMANDS = {
    "run": run,
    "show": show,
    "check": check,
    "report": report,
    "compare": compare,
    "export": export,
    "replay": replay,
    "doctor": doctor,
}
_OWN_FLAGS = ("-h", "--help", "--version")
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # Of a file that goes to a pipe, as with `--out /dev/stdout`.
        return 0
    except (RunError, SettingError, OSError) as error:
        terminal.warn(_reason(error))
        return BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def build_parser() -> Parser:
    parser = Parser(
        prog="otel-ml",
        description="Record machine-learning runs with OpenTelemetry, and look into them.",
        examples={
            "otel-ml run --out runs/first train.py --epochs 3": "Record an unchanged script.",
            "otel-ml show runs/first": "See its time, loss and gradients.",
            "otel-ml check runs/first": "Ask what is wrong with it.",
            "otel-ml compare runs/first runs/second": "Ask what changed, and what got slower.",
            "otel-ml report --help": "Each command has its own help and examples.",
        },
        status="0, or 1 when check or compare finds something, or 2 for bad input. "
        "run passes on its program's.",
    )
    parser.add_argument("--version", action="version", version=f"otel-ml {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS.values():
        command.register(subparsers)
    return parser


def _dispatch(words: Sequence[str]) -> int:
    parser = build_parser()
    if not words:
        terminal.aside(parser.format_help().rstrip())
        return BAD_INPUT
    try:
        if words[0] not in (*_COMMANDS, *_OWN_FLAGS):
            parser.error(_about_unknown(words[0]))
        arguments = parser.parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    return int(arguments.handler(arguments))


def _about_unknown(word: str) -> str:
    if word.endswith(".py"):
        return f"to record a script, use: otel-ml run {word}"
    hint = suggestion(word, (*_COMMANDS, *_OWN_FLAGS))
    if word.startswith("-"):
        return f"there is no option {word}{hint}" if hint else f"give a command first, and {word} after it"
    return f"there is no command {word!r}" + (hint or f"; the commands are {', '.join(_COMMANDS)}")


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
