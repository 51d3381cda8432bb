"""A diagnosis for people, as `check` prints it."""

from __future__ import annotations

import textwrap

from otel_ml._faults import printable
from otel_ml._text import counted
from otel_ml.cli import terminal
from otel_ml.diagnosis.finding import Diagnosis, Finding
from otel_ml.store.run import Run


def of_diagnosis(run: Run, diagnosis: Diagnosis) -> list[str]:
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
        lines += ["", *of_finding(finding, several)]
    lines.append("")
    for key, error in diagnosis.failed.items():
        lines += _wrapped("Raised   ", f"{key}: {error}")
    if diagnosis.checked:
        lines += _wrapped("Checked  ", ", ".join(diagnosis.checked))
    for place, (key, needs) in enumerate(diagnosis.lacking.items()):
        lines += _wrapped(" " * 9 if place else "No data  ", f"{key} needs {needs}", hanging=2)
    return lines


def of_finding(finding: Finding, several: bool) -> list[str]:
    """It names the worker if there are `several`."""
    others = len(finding.workers) - 1
    where = f" ({finding.worker} and {others} more)" if others else f" ({finding.worker})"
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
