"""What a rule says about a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_ml._text import finite_or_text


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. Any of its text may hold the user's names: escape it where it is shown."""

    rule: str
    mode: str
    step: int  # Where it began, counted in `mode`.
    worker: str
    subject: str  # What is at fault: `input`, a module, a tensor, a phase, a worker, a component, a feature.
    evidence: str  # What was seen, in whole sentences with the numbers.
    advice: str  # What to try.
    numbers: Mapping[str, float] = field(default_factory=dict)  # The evidence's. Times are in seconds.
    subjects: tuple[str, ...] = ()  # All that are affected, beginning with `subject`.
    workers: tuple[str, ...] = ()  # All that saw it.
    symptoms: tuple[Finding, ...] = ()  # What other rules saw that follows from this.

    def __post_init__(self) -> None:
        object.__setattr__(self, "subjects", self.subjects or (self.subject,))
        object.__setattr__(self, "workers", self.workers or (self.worker,))

    @property
    def headline(self) -> str:
        """`non_finite at train step 412: decoder.norm`."""
        return f"{self.rule} at {self.mode} step {self.step:,}: {self.subject}"

    def as_json(self) -> dict[str, Any]:
        """Strict JSON: a number that is not finite becomes a string."""
        return {
            "rule": self.rule,
            "mode": self.mode,
            "step": self.step,
            "worker": self.worker,
            "subject": self.subject,
            "evidence": self.evidence,
            "advice": self.advice,
            "numbers": {name: finite_or_text(value) for name, value in self.numbers.items()},
            "subjects": list(self.subjects),
            "workers": list(self.workers),
            "symptoms": [symptom.as_json() for symptom in self.symptoms],
        }


@dataclass(frozen=True)
class Diagnosis:
    """What all the rules made of a run."""

    findings: tuple[Finding, ...] = ()  # Causes come first.
    checked: tuple[str, ...] = ()  # The rules that had what they need.
    lacking: Mapping[str, str] = field(default_factory=dict)  # The others, each with what it needs.
    failed: Mapping[str, str] = field(default_factory=dict)  # Rules that raised, each with its error.
    ended_on: str | None = None  # The error that ended the program. No rule is needed to find that.

    def as_json(self) -> dict[str, Any]:
        return {
            "findings": [finding.as_json() for finding in self.findings],
            "checked": list(self.checked),
            "lacking": dict(self.lacking),
            "failed": dict(self.failed),
            "ended_on": self.ended_on,
        }
