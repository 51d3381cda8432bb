"""What is wrong with the run, if anything, and how far that could be checked."""

from __future__ import annotations

from collections.abc import Container

from otel_ml._text import counted
from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import markup
from otel_ml.cli.reporting.markup import Content, Html, tag
from otel_ml.cli.reporting.mishaps import Mishaps
from otel_ml.diagnosis.finding import Diagnosis, Finding

_MOST_FINDINGS, _MOST_NAMES = 100, 12


def headline(diagnosis: Diagnosis, mishaps: Mishaps) -> tuple[str, str]:
    """The words, and their tone."""
    if diagnosis.findings:
        return f"{counted(len(diagnosis.findings), 'problem')} found", "bad"
    if mishaps.crashed:
        return "The run ended in an error", "bad"
    if not diagnosis.checked:
        return "Too little was recorded to judge this run", "unsure"
    if mishaps.sentences or diagnosis.failed:
        return "No rule found a problem, but not all went well", "unsure"
    return "No problem found", "good"


def card(contents: Contents, diagnosis: Diagnosis, mishaps: Mishaps, tensors: Container[str]) -> Html:
    """A name among `tensors` becomes a link to its distribution."""
    words, tone = headline(diagnosis, mishaps)
    failures = [f"The rule {rule} raised {error}" for rule, error in diagnosis.failed.items()]
    findings = diagnosis.findings[:_MOST_FINDINGS]
    left_out = len(diagnosis.findings) - len(findings)
    return tag(
        f"div.verdict.{tone}",
        tag("h2", words),
        (tag("p", sentence) for sentence in (*mishaps.sentences, *failures)),
        (_finding(contents, finding, tensors) for finding in findings),
        markup.note(f"And {left_out:,} more, which otel-ml check lists.") if left_out else None,
        _coverage(diagnosis),
    )


def _finding(contents: Contents, finding: Finding, tensors: Container[str]) -> Html:
    def named(subject: str) -> Html:
        name = tag("code", subject)
        return tag("a", name, href="#tensors", data_tensor=subject) if subject in tensors else name

    where = [f"{finding.mode} step {finding.step:,}"] if contents.modes else []
    if len(contents.workers) > 1 and finding.worker != finding.subject:
        where.append(counted(len(finding.workers), "worker") if len(finding.workers) > 1 else finding.worker)
    others = [subject for subject in finding.subjects if subject != finding.subject]
    also: list[Content] = [(" ", named(subject)) for subject in others[:_MOST_NAMES]]
    also += [f" and {len(others) - _MOST_NAMES:,} more"] * (len(others) > _MOST_NAMES)
    symptoms = [
        tag("p", tag("code", each.rule), " ", each.evidence) for each in finding.symptoms[:_MOST_NAMES]
    ]
    return tag(
        "article.finding",
        tag("h3", tag("code.rule", finding.rule), named(finding.subject), tag("span.note", ", ".join(where))),
        tag("p", _with_code(finding.evidence)),
        markup.note("Also:", also) if others else None,
        tag("p", tag("b", "What to try: "), _with_code(finding.advice)) if finding.advice else None,
        markup.folded(f"{counted(len(finding.symptoms), 'symptom')} of this", symptoms) if symptoms else None,
    )


def _with_code(text: str) -> Content:
    """Rules put names and code between backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return text
    return [tag("code", part) if number % 2 else part for number, part in enumerate(parts)]


def _coverage(diagnosis: Diagnosis) -> Html | None:
    if not (diagnosis.checked or diagnosis.lacking):
        return None
    found = {each.rule for finding in diagnosis.findings for each in (finding, *finding.symptoms)}
    results: dict[str, Content] = {
        rule: tag("span.alarm", "found something") if rule in found else "passed"
        for rule in diagnosis.checked
    }
    results |= {
        rule: tag("span.note", "needs ", _with_code(need)) for rule, need in diagnosis.lacking.items()
    }
    title = f"{counted(len(diagnosis.checked), 'rule')} ran"
    title += f"; {len(diagnosis.lacking):,} had no data to judge" if diagnosis.lacking else ""
    rows = ([tag("code", rule), result] for rule, result in results.items())
    return markup.folded(title, markup.table(["Rule", "Result"], rows, "words"))
