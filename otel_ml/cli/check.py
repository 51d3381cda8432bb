"""`otel-ml check`."""

from __future__ import annotations

import argparse
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from otel_ml._text import duration
from otel_ml.cli import terminal
from otel_ml.cli.arguments import (
    BAD_INPUT,
    FOUND_SOMETHING,
    add_command,
    add_json_argument,
    add_run_arguments,
)
from otel_ml.cli.progress import Progress
from otel_ml.cli.rule_options import add_rule_arguments, rule_settings

if TYPE_CHECKING:
    from otel_ml.diagnosis.checking import Checker
    from otel_ml.store.run import Run

_POLL_SECONDS = 1.0
_START_SECONDS = 30.0
# A job of ours notes its memory twice a minute, even when it hangs. smdebug's do not, and get ten times this.
_SILENT_SECONDS = 180.0


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "check",
        _check,
        summary="say what is wrong with a run",
        description="Run the rules on a run, ours or smdebug's, finished or live.",
        examples={
            "otel-ml check runs/first": "Print each finding, with its evidence and what to try.",
            "otel-ml check runs/first --follow": "Watch a job that is running.",
            "otel-ml check runs/first --rules input_bound.share=0.5,overfit=off": "Tune the rules.",
            "otel-ml check runs/first --custom-rules my_rules.py --json": "Add your own, and print JSON.",
        },
        status="0 with no finding, 1 with any, and 2 for bad input or if a rule raised and none was found.",
    )
    add_run_arguments(parser)
    add_json_argument(parser)
    parser.add_argument(
        "--follow", action="store_true", help="print findings as they come, until the run ends"
    )
    add_rule_arguments(parser)


def _check(arguments: argparse.Namespace) -> int:
    from otel_ml.cli import findings
    from otel_ml.diagnosis.checking import Checker

    settings = rule_settings(arguments)
    run = _open(arguments)
    checker = Checker(run, settings)
    finished = run.finished
    with Progress("Reading") as progress:
        checker.advance(progress)
    if arguments.follow and not finished:
        _follow(run, checker, arguments.json)
    checker.finish()
    diagnosis = checker.diagnosis()
    if arguments.json:
        terminal.say_json({"run_id": run.run_id, "finished": run.finished, **diagnosis.as_json()})
    else:
        terminal.say("\n".join(findings.of_diagnosis(run, diagnosis)))
    return FOUND_SOMETHING if diagnosis.findings else BAD_INPUT if diagnosis.failed else 0


def _open(arguments: argparse.Namespace) -> Run:
    """A job that was only just launched has no folder yet."""
    from otel_ml.store.errors import NotARun, RunNotFound
    from otel_ml.store.run import open_run

    deadline, told = time.monotonic() + _START_SECONDS * arguments.follow, False
    while True:
        try:
            return open_run(arguments.folder, arguments.attempt)
        except (RunNotFound, NotARun):
            if time.monotonic() >= deadline:
                raise
        if not told:
            terminal.warn(f"waiting for a run in {arguments.folder}")
        told = True
        time.sleep(_POLL_SECONDS)


def _follow(run: Run, checker: Checker, aside: bool) -> None:
    """Print findings, on stderr if `aside`, until the run ends or is gone, nobody reads, or Ctrl-C."""
    from otel_ml.cli import findings
    from otel_ml.diagnosis.causes import identity
    from otel_ml.store.notes import MEMORY

    said, items, heard = set(), checker.items, time.monotonic()
    patience = _SILENT_SECONDS if next(run.notes(MEMORY), None) else _SILENT_SECONDS * 10
    with suppress(KeyboardInterrupt):
        while True:
            finished, started = run.finished, time.monotonic()
            checker.advance()
            if finished:
                return
            for finding in checker.diagnosis().findings:
                if (key := (*identity(finding), finding.worker)) not in said:
                    said.add(key)
                    text = "\n".join([*findings.of_finding(finding, run.num_workers > 1), ""])
                    if aside:
                        terminal.aside(text)
                    elif not terminal.say(text):
                        return
            if checker.items != items:
                items, heard = checker.items, time.monotonic()
            elif started - heard > patience:
                terminal.warn(f"nothing new for {duration(patience)}; the job seems gone")
                return
            time.sleep(max(_POLL_SECONDS, 4 * (time.monotonic() - started)))
