"""`otel-ml check`."""

from __future__ import annotations

import argparse
import json
import os
import textwrap
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from otel_ml._faults import printable
from otel_ml._text import counted, duration
from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_command, add_json_argument, add_run_arguments
from otel_ml.cli.progress import Progress
from otel_ml.settings import Settings, resolve, rules
from otel_ml.settings.given import Given

if TYPE_CHECKING:
    from otel_ml.diagnosis.checking import Checker
    from otel_ml.diagnosis.finding import Diagnosis, Finding
    from otel_ml.store.run import Run

_VARIABLES = ("OTEL_ML_RULES", "OTEL_ML_CUSTOM_RULES", "OTEL_ML_CONFIG")
_POLL_SECONDS = 1.0
_START_SECONDS = 30.0
_SILENT_SECONDS = (
    180.0  # A job of ours notes its memory twice a minute, even when it hangs. smdebug's do not.
)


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


def add_rule_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rules", action="append", default=[], metavar="KEY=VALUE", help="set thresholds, or turn rules off")
    add(
        "--custom-rules",
        action="append",
        default=[],
        metavar="FILE",
        help="a file or module of your own rules",
    )
    add("--config", metavar="FILE", help="a config file, for its `rules` and `custom_rules`")


def _check(arguments: argparse.Namespace) -> int:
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
        document = {"run_id": run.run_id, "finished": run.finished, **diagnosis.as_json()}
        terminal.say(json.dumps(document, indent=2, allow_nan=False))
    else:
        terminal.say("\n".join(_lines(run, diagnosis)))
    return 1 if diagnosis.findings else 2 if diagnosis.failed else 0


def rule_settings(arguments: argparse.Namespace) -> Settings:
    """Only diagnosis's: another variable that is wrong is no reason to refuse a check."""
    environ = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    settings = resolve({"config": arguments.config}, environ)
    choices = [each for text in arguments.rules for each in rules.choices(Given("--rules", text))]
    custom = tuple(Given("--custom-rules", each) for each in arguments.custom_rules)
    return replace(
        settings, rules=(*settings.rules, *choices), custom_rules=custom or settings.custom_rules, stop_on=()
    )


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
                    text = "\n".join([*_finding(finding, run.num_workers > 1), ""])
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


def _lines(run: Run, diagnosis: Diagnosis) -> list[str]:
    found, several = len(diagnosis.findings), run.num_workers > 1
    verdict = "nothing wrong found" if diagnosis.checked else "no data"
    if found or diagnosis.ended_on:
        verdict = counted(found, "finding") if found else "no finding"
    if diagnosis.ended_on:
        verdict += f". It ended on {diagnosis.ended_on.rstrip('.')}"
    elif not run.finished:
        verdict += " so far; the run has not finished"
    lines = _wrapped("", f"{run.run_id}: {verdict}.")
    for finding in diagnosis.findings:
        lines += ["", *_finding(finding, several)]
    lines.append("")
    for key, error in diagnosis.failed.items():
        lines += _wrapped("Raised   ", f"{key}: {error}")
    if diagnosis.checked:
        lines += _wrapped("Checked  ", ", ".join(diagnosis.checked))
    for place, (key, needs) in enumerate(diagnosis.lacking.items()):
        lines += _wrapped(" " * 9 if place else "No data  ", f"{key} needs {needs}", hanging=2)
    return lines


def _finding(finding: Finding, several: bool) -> list[str]:
    workers = finding.workers or (finding.worker,)
    where = f" ({finding.worker}{f' and {len(workers) - 1} more' if workers[1:] else ''})"
    lines = _wrapped("", finding.headline + (where if several and finding.subject != finding.worker else ""))
    lines += _wrapped("  ", finding.evidence)
    if finding.advice:
        lines += _wrapped("  Try: ", finding.advice)
    if finding.symptoms:
        lines += _wrapped("  It explains: ", "; ".join(each.headline for each in finding.symptoms))
    return lines


def _wrapped(label: str, text: str, hanging: int = 0) -> list[str]:
    width, indent = terminal.width(), " " * (len(label) + hanging)
    return textwrap.wrap(
        printable(text), width, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )
