"""A program written for one release keeps working in the next."""

import pytest

from tests.promises import surface
from tests.promises.signatures import accepts_every_call, spelled


def test_every_promise_is_kept():
    assert surface.broken(surface.promised(), surface.current()) == []


def test_nothing_becomes_public_by_accident():
    """Make it private; or if it is meant to be kept for good, run `python -m tests.promises.surface`."""
    assert surface.current().items() - surface.promised().items() == set()


def test_a_lost_name_and_a_changed_unit_are_found(monkeypatch):
    before = surface.current()
    monkeypatch.delattr("otel_ml.store.run.Run.scalars")
    in_milliseconds = surface.instruments.STEP_AGE._replace(unit="ms")
    monkeypatch.setattr(surface.instruments, "STEP_AGE", in_milliseconds)
    assert surface.broken(before, surface.current()) == [
        "object Run.scalars is gone",
        "metric ml.step.age was gauge s, and is gauge ms",
    ]


def test_a_signature_is_spelled_without_what_is_private():
    def function(self, a: int, /, b: str = "x", *, c=object(), _hidden=None, **_): ...  # noqa: B008

    assert spelled(function) == "(a, /, b='x', *, c=..., **_)"


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, /)", "(renamed)", True),
        ("(a, *, b=1)", "(a=0, b=1)", True),
        ("(*, a=1, b=2)", "(*, b=2, a=1)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a)", "(renamed)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, /)", "()", False),
        ("(a, **more)", "(a)", False),
    ],
)
def test_a_signature_may_only_widen(old, new, kept):
    assert accepts_every_call(old, new) is kept
