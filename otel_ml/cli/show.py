"""`otel-ml show`."""

from __future__ import annotations

import argparse
from typing import Any

from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_command, add_json_argument, add_run_arguments


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "show",
        _show,
        summary="summarise a run",
        description="Print where a run's time went, how its loss moved, and its tensors' statistics.",
        examples={
            "otel-ml show runs/first": "Summarise a run, finished or live.",
            "otel-ml show runs/first --attempt 1 --all": "Its first launch, with every tensor.",
            "otel-ml show runs/first --json": "For a script. Times are in seconds.",
        },
    )
    add_run_arguments(parser)
    add_json_argument(parser)
    parser.add_argument("--all", action="store_true", help="cut no list short, and check every saved step")


def _show(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.contents import Contents
    from otel_ml.cli.showing import as_json, as_text

    contents = Contents(arguments.folder, arguments.attempt)
    if arguments.json:
        terminal.say_json(as_json.document(contents))
    else:
        terminal.say(as_text.render(contents, arguments.all))
    return 0
