import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from otel_ml.collections import modes
from otel_ml.store import errors, frames, table
from otel_ml.store.run import open_run
from otel_ml.store.table import StepBlock
from tests.store.samples import EPOCH, PHASES, block, new_writer, write_run


@st.composite
def blocks(draw):
    rows = draw(st.integers(0, 5))
    column = arrays(np.int64, rows)
    series = st.integers(0, 4).flatmap(lambda n: st.tuples(arrays(np.int64, n), arrays(np.float64, n)))
    return StepBlock(
        draw(st.sampled_from(modes)),
        *(draw(column) for _ in range(4)),
        draw(arrays(np.uint8, rows, elements=st.integers(0, table.FAILED | table.SKIPPED))),
        draw(st.dictionaries(st.text(), column, max_size=3)),
        draw(st.dictionaries(st.text(), series, max_size=3)),
    )


def frame_of(encoded):
    split = 24 + int.from_bytes(encoded[20:24], "little")
    return frames.Frame(encoded[4], modes(encoded[5]), encoded[24:split], encoded[split:], len(encoded))


@given(blocks())
def test_any_block_comes_back(original):
    np.testing.assert_equal(vars(table.decode(frame_of(table.encode(original)))), vars(original))


@pytest.mark.parametrize("longest", [10**7, 10**11])
def test_a_step_takes_at_most_100_bytes(longest):
    random, steps = np.random.default_rng(0), np.arange(10**6, 10**6 + 20)
    durations = random.integers(0, longest, 20)
    phases = {phase: random.integers(-1, longest, 20) for phase in PHASES}
    scalars = {name: (steps, random.random(20)) for name in ("loss", "learning_rate", "batch_size")}
    full = StepBlock(
        modes.TRAIN, steps, steps, EPOCH + durations.cumsum(), durations, steps % 3, phases, scalars
    )
    assert len(table.encode(full)) <= 100 * 20


def test_blocks_are_joined_sorted_and_followed_live(writer, tmp_path):
    writer.append_steps(block([3, 1]))
    run = open_run(tmp_path)
    assert run.step_table("train").steps.tolist() == [1, 3]
    later = block([2, 0])
    later.phases = {"io": np.array([20, -1])}
    writer.append_steps(later)
    writer.append_steps(
        StepBlock(modes.TRAIN, scalars={"late": (np.array([3, 0]), np.array([np.inf, np.nan]))})
    )
    joined = run.step_table("train")
    assert (joined.steps.tolist(), joined.flags.tolist()) == ([0, 1, 2, 3], [0, 1, 2, 0])
    assert (joined.starts - EPOCH).tolist() == [0, 10**7, 2 * 10**7, 3 * 10**7]
    assert (joined.phases["data"].tolist(), joined.phases["io"].tolist()) == (
        [-1, 1, -1, 3],
        [-1, -1, 20, -1],
    )
    np.testing.assert_equal(run.scalars("late"), ([0, 3], [np.nan, np.inf]))
    np.testing.assert_equal(run.scalars("loss"), ([0, 1, 2, 3], [1, 1 / 2, 1 / 3, 1 / 4]))


def test_more_blocks_than_are_joined_at_once(writer, tmp_path):
    for step in range(2100):
        writer.append_steps(block([step]))
    np.testing.assert_equal(vars(open_run(tmp_path).step_table()), vars(block(range(2100))))


def test_modes_and_workers_that_only_the_table_knows(tmp_path):
    for rank in (10, 2):
        new_writer(tmp_path, worker=f"worker_{rank}", num_workers=3).append_steps(block([rank]))
    new_writer(tmp_path, worker="worker_11", num_workers=3).append_steps(block([0], modes.EVAL, 50))
    run = open_run(tmp_path)
    assert (run.workers(), run.modes()) == (["worker_2", "worker_10", "worker_11"], [modes.TRAIN, modes.EVAL])
    assert [
        run.scalars("loss", worker=worker)[0].tolist() for worker in (None, "worker_10", "worker_11")
    ] == [[2], [10], []]
    assert run.scalars("loss", "eval")[0].tolist() == run.step_table("eval").steps.tolist() == [0]
    assert run.scalars("loss", "global", "worker_11")[0].tolist() == [50]
    assert (run.scalar_names(), run.scalar_names("predict"), run.steps()) == (["loss"], [], [])
    assert (run.mode_modestep(2), run.global_step("train", 2)) == ((modes.TRAIN, 2), 2)
    with pytest.raises(errors.InvalidWorker):
        run.step_table("train", "worker_3")


def test_changing_a_result_changes_nothing_in_the_run(tmp_path):
    write_run(tmp_path)
    run = open_run(tmp_path)
    run.step_table().steps[:] = run.scalars("loss")[1][:] = run.tensor("loss").value(2)[...] = 9
    assert (run.step_table().steps[0], run.scalars("loss")[1][0], run.tensor("loss").value(2)) == (0, 1, 1)
