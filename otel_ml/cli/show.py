"""`otel-ml show`."""

from __future__ import annotations

import argparse
from typing import Any

from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_run_arguments


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "show",
        help="summarise a run",
        description="Print where a run's time went, how its loss moved, and its tensors' statistics.",
        epilog="example: otel-ml show runs/first --json",
    )
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print strict JSON, with times in seconds")
    parser.add_argument("--all", action="store_true", help="cut no list short, and check every saved step")
    parser.set_defaults(handler=_show)


def _show(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.contents import Contents
    from otel_ml.cli.showing import as_json, as_text

    contents = Contents(arguments.folder, arguments.attempt)
    terminal.say(as_json.render(contents) if arguments.json else as_text.render(contents, arguments.all))
    return 0
