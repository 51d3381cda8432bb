"""`otel-ml report`."""

from __future__ import annotations

import argparse
from typing import Any

from otel_ml._faults import printable
from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_command, add_run_arguments
from otel_ml.cli.progress import Progress
from otel_ml.cli.rule_options import add_rule_arguments, rule_settings
from otel_ml.settings import SettingError


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "report",
        _report,
        summary="write a run's verdict and charts as one HTML file",
        description="Write one HTML file that needs no network: the verdict, then the charts behind it.",
        examples={
            "otel-ml report runs/first": "Write first-report.html.",
            "otel-ml report runs/first --out page.html --rules overfit=off": "Name it, and skip a rule.",
        },
        status="0 whatever the verdict, or 2 for bad input.",
    )
    add_run_arguments(parser)
    parser.add_argument(
        "-o", "--out", metavar="PATH", help="a file, or - for stdout (default: named after DIR)"
    )
    add_rule_arguments(parser)


def _report(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.contents import Contents
    from otel_ml.cli.exporting.target import Target
    from otel_ml.cli.reporting import page

    plotly = page.plotly_script()
    if plotly is None:
        raise SettingError(page.NEEDS_PLOTLY)
    settings, contents = rule_settings(arguments), Contents(arguments.folder, arguments.attempt)
    name = f"{contents.file_stem}-report.html"
    target = Target(arguments.out or name, run_folder=arguments.folder)
    # Opened first, so that a path which cannot be written does not cost the wait.
    with target.single_file(name) as file:
        with Progress("Reading") as progress:
            report = page.render(contents, plotly, settings, progress)
        file.write(report.html.encode())
    if not target.is_stream:
        terminal.say(f"{report.headline}.\nWrote {printable(target.path)}")
    return 0
