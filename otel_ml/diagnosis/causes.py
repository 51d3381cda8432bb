"""One cause is one finding: join what several workers saw, and put symptoms under their cause."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.diagnosis.snapshot import is_gradient
from otel_ml.store.layout import worker_order

_RANK = {rule.id: place for place, rule in enumerate(BUILT_IN)}

_STUCK = {"not_updating", "loss_not_decreasing"}
_STARVED = {"vanishing_gradients", "update_ratio", *_STUCK}
_WRECKED = {"loss_spike", "dead_units", "saturated_activation", "overfit", *_STARVED}
# What each cause leads to. A NaN is never put under anything: it ends a run's worth, and alerts go by its id.
_EFFECTS = {
    "exploding_gradients": _WRECKED,
    "non_finite": {"exploding_gradients", "replica_drift", *_WRECKED},
    "update_ratio": {"exploding_gradients", *_WRECKED},
    "dead_units": _STARVED,
    "saturated_activation": _STARVED,
    "vanishing_gradients": _STARVED,
    "not_updating": {"update_ratio", "loss_not_decreasing"},
    "loss_spike": {"loss_not_decreasing", "overfit"},
    "straggler": {"input_bound", "slowdown"},
    "recompiles": {"slowdown", "memory_growth", "straggler"},
}
_RUNAWAY = 1e4  # Gradients that grow this much are the story, whatever set them off.
_OVERWRITTEN = 5  # Unless they calm down after one update of so many times the weights.
_RUN_UP = 100  # Steps before a NaN in which a jump of the loss is the same event.


def arrange(findings: Iterable[Finding]) -> list[Finding]:
    """Causes first, each with its symptoms."""
    causes: list[Finding] = []
    for finding in sorted(_joined(findings), key=lambda each: (_RANK.get(each.rule, len(_RANK)), each.step)):
        for place, cause in enumerate(causes):
            if explains(cause, finding):
                causes[place] = _with(cause, finding)
                break
        else:
            for effect in [each for each in causes if explains(finding, each)]:
                causes.remove(effect)
                finding = _with(finding, effect)
            causes.append(finding)
    nan = next((each for each in causes if each.rule == "non_finite"), None)
    leading = [each for each in causes if nan is not None and _leads_to(each, nan)]
    return leading + [each for each in causes if each not in leading]


def identity(finding: Finding) -> tuple[str, str]:
    """What makes two findings one. A user's rule may have something to say on each of several subjects."""
    return finding.rule, "" if finding.rule in _RANK else finding.subject


def title(finding: Finding) -> str:
    """What goes before its evidence. A built-in rule's evidence gives the step and the subject itself."""
    return finding.rule if finding.rule in _RANK else finding.headline


def is_common_to_ranks(finding: Finding) -> bool:
    """Whether ranks that train one model all see it, so that the first can speak for them."""
    if finding.rule == "non_finite":
        return is_gradient(finding.subject)
    return finding.rule in _WRECKED | {"exploding_gradients"} and finding.rule != "loss_spike"


def explains(cause: Finding, effect: Finding) -> bool:
    if cause.rule == effect.rule:
        return False
    if cause.rule == "input_bound" and effect.rule == "slowdown":
        return effect.subject == cause.subject
    if effect.rule not in _EFFECTS.get(cause.rule, ()):
        return False
    if cause.rule == "non_finite":
        lead = _RUN_UP if effect.rule == "loss_spike" and cause.subject != "input" else 0
        return cause.mode == effect.mode and cause.step - lead <= effect.step <= cause.step + _RUN_UP
    if {cause.rule, effect.rule} == {"exploding_gradients", "update_ratio"}:
        blast, updates = (cause, effect) if effect.rule == "update_ratio" else (effect, cause)
        first = _ran_away(blast, updates) or blast.step < updates.step
        return (first or not _too_large(updates)) == (cause is blast)
    if effect.rule == "update_ratio" and _too_large(effect):
        return False
    if cause.rule == "update_ratio" and not _too_large(cause):
        return effect.rule in _STUCK
    if cause.rule == "not_updating" and effect.rule == "update_ratio":
        return False  # Updates that are merely tiny also leave some weights as they were.
    if cause.rule == "loss_spike":
        undid_progress = cause.numbers["usual"] < 0.95 * effect.numbers.get("first", 0)
        return undid_progress or not cause.numbers.get("recovered")
    if cause.rule == "recompiles" and effect.rule == "straggler":
        return cause.workers == (effect.worker,)
    return True


def _ran_away(blast: Finding, updates: Finding) -> bool:
    numbers = blast.numbers
    if numbers.get("overflowed") or "loss" in numbers:
        return True
    overwritten = numbers.get("subsided") and updates.numbers.get("ratio", 0) >= _OVERWRITTEN
    return numbers.get("growth", _RUNAWAY) >= _RUNAWAY and not overwritten


def _too_large(updates: Finding) -> bool:
    return updates.numbers.get("ratio", 0) > 1e-3


def _leads_to(finding: Finding, nan: Finding) -> bool:
    blast = finding.rule == "exploding_gradients" or (finding.rule == "update_ratio" and _too_large(finding))
    return blast and finding.step <= nan.step and nan.subject != "input"


def _with(cause: Finding, effect: Finding) -> Finding:
    return replace(cause, symptoms=(*cause.symptoms, replace(effect, symptoms=()), *effect.symptoms))


def _joined(findings: Iterable[Finding]) -> list[Finding]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for each in findings:
        groups.setdefault(identity(each), []).append(each)
    joined = []
    for group in groups.values():
        workers = tuple(sorted({each.worker for each in group}, key=worker_order))
        first = min(group, key=_nearness_to_source)
        joined.append(replace(first, workers=workers))
    return joined


def _nearness_to_source(finding: Finding) -> tuple[object, ...]:
    """Averaging gradients spreads one rank's trouble to the others, within the step."""
    second_hand = is_gradient(finding.subject) or finding.subject == "grad_norm"
    return finding.mode != "train", finding.step, second_hand, worker_order(finding.worker)
