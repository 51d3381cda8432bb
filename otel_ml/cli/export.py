"""`otel-ml export`."""

from __future__ import annotations

import argparse
import importlib
from typing import Any

from otel_ml._faults import printable
from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_command, add_run_arguments

# Each format's default target, and what to do with it.
_FORMATS = {
    "tensorboard": ("{run}-tensorboard", "Give it to tensorboard --logdir."),
    "perfetto": ("{run}-trace.json", "Open it in Perfetto or chrome://tracing."),
    "csv": ("{run}-csv", "It holds steps.csv, scalars.csv, summaries.csv and reductions.csv."),
}


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "export",
        _export,
        summary="convert a run for TensorBoard, Perfetto or a spreadsheet",
        description="Write a run in another tool's format. The run itself is never changed.",
        examples={
            "otel-ml export runs/first --to tensorboard": "Write first-tensorboard/, for --logdir.",
            "otel-ml export runs/first --to perfetto --out trace.json": "Write a timeline of every step.",
            "otel-ml export runs/first --to csv --out tables": "Write four tables into a folder.",
        },
    )
    add_run_arguments(parser)
    parser.add_argument("--to", required=True, type=str.lower, choices=_FORMATS, help="the format")
    parser.add_argument(
        "-o",
        "--out",
        metavar="PATH",
        help="a folder; for perfetto a file, or - for stdout (default: named after DIR)",
    )


def _export(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.contents import Contents
    from otel_ml.cli.exporting.target import Target

    contents = Contents(arguments.folder, arguments.attempt)
    default, advice = _FORMATS[arguments.to]
    path = arguments.out or default.format(run=contents.file_stem)
    target = Target(path, run_folder=arguments.folder)
    importlib.import_module(f"otel_ml.cli.exporting.to_{arguments.to}").write(contents, target)
    if not target.is_stream:
        terminal.say(f"Wrote {printable(target.path)}\n{advice}")
    return 0
