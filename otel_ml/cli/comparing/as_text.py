"""A comparison for people."""

from __future__ import annotations

import math
from collections.abc import Iterator

from otel_ml._faults import printable
from otel_ml._text import counted, duration, number, percent
from otel_ml.cli import layout, terminal
from otel_ml.cli.comparing.comparison import Comparison
from otel_ml.cli.comparing.timing import Change, Steps
from otel_ml.cli.comparing.values import Agreement
from otel_ml.cli.hyperparameters import spelled

_LONGEST_LIST, _MOST_NAMES = 20, 3
_BESIDE_VALUES = 28  # Columns that two hyperparameters leave for their name.
_NOTICEABLE = 0.1
_BUSIER = (
    "B lost time in a way that a busier machine would explain, which is not counted. "
    "To be sure, run both on a quiet one."
)
_QUIETER = "B gained time in a way that a quieter machine would explain, which is not counted."
_FIGURES = {
    "l2": "l2 norm",
    "count": "count of finite values",
    "nan_count": "NaN count",
    "inf_count": "Inf count",
}


def render(comparison: Comparison, limit: float | None, everything: bool) -> str:
    most = None if everything else _LONGEST_LIST
    runs = [
        printable(f"{side}  {each.run.path}" + ("" if each.finished else " (unfinished)"))
        for side, each in zip("AB", comparison.runs, strict=True)
    ]
    sections = [
        [line for sentence in _verdict(comparison, limit) for line in layout.paragraph(sentence, indent="")],
        runs,
        _hyperparameters(comparison, most),
        *map(_steps, comparison.steps),
        _components(comparison.components, most),
        _about_the_machine(comparison),
        _values(comparison),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _verdict(comparison: Comparison, limit: float | None) -> Iterator[str]:
    slower = sorted(comparison.slower_than(0), key=lambda change: -change.share)
    for each in comparison.steps:
        if each.step.is_slower:
            worst = max(each.phases, key=lambda phase: phase.added or 0)
            yield f"B's {each.step.mode} step is {percent(each.step.share)} slower, mostly in {worst.name}."
    for change in [change for change in slower if change.pipeline is not None][:_MOST_NAMES]:
        yield f"B's component {change.name} is {percent(change.share)} slower."
    if not slower:
        yield (
            "B is no slower than A, beyond the noise."
            if comparison.timed
            else "There are no times to compare."
        )
    if count := len(comparison.hyperparameters):
        yield f"{counted(count, 'hyperparameter')} {'differs' if count == 1 else 'differ'}."
    for what, agreement in (("losses", comparison.losses), ("tensors", comparison.tensors)):
        if parting := agreement.parting:
            yield f"The {what} part ways at {_step(parting.mode, parting.step)}."
    if limit is not None and comparison.timed:
        yield f"That is {'over' if comparison.slower_than(limit) else 'within'} --fail-over {100 * limit:g}%."


def _hyperparameters(comparison: Comparison, most: int | None) -> list[str]:
    longest = (terminal.width() - _BESIDE_VALUES) // 2
    rows = [
        [name, *(spelled(own[side], longest) if side in own else "-" for side in "ab")]
        for name, own in comparison.hyperparameters.items()
    ]
    shown, note = layout.cut(rows, most)
    return layout.table(["Hyperparameters", "A", "B"], shown, "<<") + note if rows else []


def _steps(steps: Steps) -> list[str]:
    step = steps.step
    rows = [_row(change.name, change) for change in steps.phases if len(steps.phases) > 1]
    lines = layout.table(
        [f"Mean {step.mode} step", "A", "B", "change", ""],
        [*rows, _row("whole step", step)],
        ">>><",
        spare=(2,),
    )
    if set(steps.workers) != {"worker_0"}:
        lines += layout.paragraph("Of the busiest workers: {} in A, {} in B.".format(*steps.workers))
    return lines


def _about_the_machine(comparison: Comparison) -> list[str]:
    """Where the means and the verdict disagree."""
    for whole in comparison.timed[:1]:
        unexplained = (whole.after or 0) - (whole.before or 0) - (whole.added or 0)
        if abs(unexplained) > _NOTICEABLE * (whole.before or 0) and (unexplained > 0 or whole.is_slower):
            return layout.paragraph(_BUSIER if unexplained > 0 else _QUIETER, indent="")
    return []


def _components(changes: list[Change], most: int | None) -> list[str]:
    several_modes = len({change.mode for change in changes}) > 1

    def label(change: Change) -> str:
        if change.name != change.pipeline:
            return layout.INDENT + change.name
        return f"{change.name} ({change.mode})" if several_modes else change.name

    telling, note = layout.cut(sorted(changes, key=lambda change: -abs(change.share)), most)
    rows = [_row(label(change), change) for change in changes if change in telling]
    return (
        layout.table(["Mean call", "A", "B", "change", ""], rows, ">>><", spare=(2,)) + note if rows else []
    )


def _row(name: str, change: Change) -> list[str]:
    before, after, added = change.before, change.after, change.added
    verdict = {"same": "within noise", "too few": "too few to tell"}.get(change.verdict, change.verdict)
    return [
        name,
        *("-" if time is None else duration(time) for time in (before, after)),
        f"{round(100 * (after / before - 1)):+,}%" if before and after is not None else "",
        f"{verdict} by {duration(abs(added))}" if added else verdict,
    ]


def _values(comparison: Comparison) -> list[str]:
    several_workers = any(len(each.workers) > 1 for each in comparison.runs)
    lines = ["Values"]
    for what, agreement in (("losses", comparison.losses), ("tensors", comparison.tensors)):
        lines += layout.paragraph(_agreement(what, agreement, several_workers))
    return lines if any(each.modes for each in comparison.runs) else []


def _agreement(what: str, agreement: Agreement, several_workers: bool) -> str:
    parting = agreement.parting
    if parting is None:
        if not agreement.compared:
            return f"The runs have no {what} in common."
        return f"The {what} agree at the {counted(agreement.compared, 'step')} that both runs have."
    subject = parting.name
    if parting.figure != "value":
        subject = f"{parting.name}'s {_FIGURES.get(parting.figure, parting.figure)}"
    where = _step(parting.mode, parting.step) + f" of {parting.worker}" * several_workers
    before, after = _told_apart(parting.before, parting.after)
    text = f"At {where}, {subject} is {before} in A and {after} in B."
    if others := parting.others:
        text += f" Also different there: {layout.first_few(others)}."
    if parting.agreed_until is None:
        return f"{text} It is the first step that both runs have."
    return f"{text} The {what} agreed up to step {parting.agreed_until:,}."


def _step(mode: str, step: int) -> str:
    return f"{mode} step {step:,}".removeprefix("global ")


def _told_apart(before: float, after: float) -> tuple[str, str]:
    """With as many digits as it takes."""
    if not math.isfinite(before - after):
        return number(before), number(after)
    spellings = ((f"{before:.{digits}g}", f"{after:.{digits}g}") for digits in range(4, 18))
    return next((pair for pair in spellings if pair[0] != pair[1]), (str(before), str(after)))
