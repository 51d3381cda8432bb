"""Stamps become phase times, by the quick way and the general one alike."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from otel_ml.telemetry import stamps
from otel_ml.telemetry.instruments import DURATION_BOUNDS
from otel_ml.telemetry.rows import Alike, pack, pack_alike, unpack
from otel_ml.telemetry.step import Afterthought, Step
from otel_ml.telemetry.table import tabulate

CODES = [stamps.PAUSE, stamps.FORWARD, stamps.BACKWARD, stamps.code_of("forward"), stamps.code_of("mine")]
phases = st.lists(st.tuples(st.sampled_from(CODES), st.integers(0, 60), st.integers(1, 12)), max_size=4)


def step_of(marked):
    step = Step(10)
    step.end = 50
    for code, start, length in marked:
        step.stamp(code, start, start + length)
    return step


def moment_by_moment(step):
    """Each nanosecond goes to the open phase of the highest precedence, and among those to the innermost."""
    owned = {}
    cut = stamps.intervals(step.stamps, step.start, step.end)
    for moment in range(step.start, step.end):
        active = [
            (stamps.precedence(p.code), i, p.code) for i, p in enumerate(cut) if p.start <= moment < p.end
        ]
        name = stamps.PHASE_NAMES[max(active)[2]] if active else "other"
        owned[name] = owned.get(name, 0) + 1
    return owned


@given(st.lists(st.tuples(phases, st.booleans()), min_size=1, max_size=4))
def test_every_moment_of_a_step_is_counted_once(described):
    described *= 9  # Steps of one pattern are done together.
    steps = [step_of(marked) for marked, _ in described]
    for step, (_, left_open) in zip(steps, described, strict=True):
        step.stamps += (stamps.DATA, 20) * left_open
    block = tabulate("train", [*map(pack, steps)], [], 0)
    for row, step in enumerate(steps):
        expected = moment_by_moment(step)
        assert block.durations[row] == 40 - expected.pop("", 0)
        assert {name: column[row] for name, column in block.phases.items() if column[row] > 0} == expected


def test_a_step_with_very_many_phases_keeps_their_totals_in_bounded_memory():
    step = Step(0)
    for at in range(0, 500_000, 10):
        step.stamp(stamps.FORWARD, at, at + 3)
        step.stamp(stamps.BACKWARD, at + 3, at + 8)
    step.end = 500_000
    assert len(step.stamps) <= stamps.MAX_STAMPS
    block = tabulate("train", [pack(step)], [], 0)
    assert {name: column[0] for name, column in block.phases.items()} == {
        "forward": 150_000,
        "backward": 250_000,
        "other": 100_000,
    }


def test_duration_buckets_tell_short_from_long():
    assert (DURATION_BOUNDS[0], DURATION_BOUNDS[-1]) == (100e-6, 600)
    assert (
        1
        < min(np.divide(DURATION_BOUNDS[1:], DURATION_BOUNDS[:-1]))
        < max(np.divide(DURATION_BOUNDS[1:], DURATION_BOUNDS[:-1]))
        < 1.67
    )


def test_rows_carry_scalars_and_join_those_of_other_steps():
    starts = range(0, 2000, 100)
    forward = stamps.FORWARD, starts, [at + 30 for at in starts]
    steps = Alike(
        starts, [at + 100 for at in starts], [forward], {"loss": np.arange(20) / 2, "lr": [0.1] * 20}
    )
    rows = pack_alike(steps, [*range(10), *range(11, 21)], range(20))
    middle, later = step_of([]), Afterthought(0, unpack(rows[3], "train"))
    middle.number, middle.scalars, later.scalars = 10, {"loss": -1.0}, {"loss": -2.0}
    block = tabulate("train", [*rows[:10], pack(middle), *rows[10:]], [later, middle], 0)
    assert block.phases["forward"].tolist() == [30] * 10 + [-1] + [30] * 10
    assert block.scalars["loss"][0].tolist() == [*range(4), *range(3, 21)]
    assert block.scalars["loss"][1][[3, 4, 11, 21]].tolist() == [1.5, -2, -1, 9.5]
    assert block.scalars["lr"][1].tolist() == [0.1] * 20
    step = unpack(rows[-1], "train")
    assert (step.stamps, step.scalars) == ([2, 1900, ~2, 1930], {"loss": 9.5, "lr": 0.1})
