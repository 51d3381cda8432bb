"""What `show` says about ranks, and how it and the reader take shards."""

import numpy as np
import pytest

import otel_ml
from otel_ml.collections import modes
from otel_ml.store import frames, notes
from otel_ml.store.fingerprints import Roster, spell
from otel_ml.store.table import StepBlock
from otel_ml.tensors.shards import Shard
from tests.store.samples import new_writer

MS = 10**6


def write_ranks(folder, ranks, *, slow=None, drifts=None, group=0, absent=0):
    steps, roster = np.arange(10), Roster(("a", "b", "c"), group, "crc32c")
    for rank in range(ranks):
        writer = new_writer(folder, worker=f"worker_{rank}", num_workers=ranks + absent)
        spent = {"data": 41 if rank == slow else 1, "backward": 9, "wait": 0 if rank == slow else 40}
        phases = {name: np.full(10, time * MS) for name, time in spent.items()}
        durations = np.full(10, 50 * MS)
        writer.append_steps(
            StepBlock(modes.TRAIN, steps, steps, steps, durations, np.zeros(10, "u1"), phases)
        )
        found = [notes.Note(notes.ROSTER, "train", 0, 0, roster.note())]
        for step in (0, 2, 5):
            odd = drifts is not None and rank == drifts[0] and step >= drifts[1]
            data = {"roster": roster.key, "hashes": spell([step, step + odd, 7])}
            found.append(notes.Note(notes.FINGERPRINT, "train", step, 0, data))
        writer.append_notes(found)
        writer.close()
    return folder


def section(cli, *arguments):
    (found,) = [each for each in cli("show", *arguments).out.split("\n\n") if each.startswith("Ranks")]
    assert max(map(len, found.splitlines())) <= 80
    return [" ".join(line.split()) for line in found.splitlines()]


def test_the_slowest_rank_comes_first_with_its_phase(cli, tmp_path):
    lines = section(cli, write_ranks(tmp_path / "run", 12, slow=7))
    assert lines[1] == "worker_7 10 50.0 ms 0 µs 40.0 ms more in data"
    assert lines[4] == "median of 12 10 10.0 ms 40.0 ms"
    assert lines[-1] == "Their weights were equal at 3 steps compared, up to 5."
    assert [
        sum("worker_" in line for line in each) for each in (lines, section(cli, tmp_path / "run", "--all"))
    ] == [6, 12]


@pytest.mark.parametrize(
    ("group", "since", "said"),
    [
        (
            0,
            5,
            "At step 5 the weights differ between worker_0 and the rest, in b; they were equal at step 2.",
        ),
        (
            None,
            2,
            "At step 2 the weights differ between worker_0 and the rest, in b; they were equal at step 0.",
        ),
        (0, 0, "At step 0 the weights differ between worker_0 and the rest, in b."),
        (None, 0, ""),  # Nothing says that they should be equal.
    ],
)
def test_the_rank_outside_the_majority_is_named(cli, tmp_path, group, since, said):
    assert (
        " ".join(section(cli, write_ranks(tmp_path / "run", 3, drifts=(0, since), group=group))[4:]) == said
    )


def test_ranks_that_never_came_are_counted(cli, tmp_path):
    assert section(cli, write_ranks(tmp_path / "run", 1, absent=3)) == [
        "Ranks",
        "3 of 4 ranks recorded nothing.",
    ]


def test_shards_are_shown_whole_at_the_steps_that_all_ranks_have(cli, tmp_path):
    for rank, steps in enumerate([(0, 100, 200, 300), (0, 200)]):
        writer = new_writer(tmp_path / "run", worker=f"worker_{rank}", num_workers=2)
        for step in steps:
            values = np.array([rank, np.nan if rank and step else 5.0])
            fields = {"summaries": {"w": otel_ml.summarize(values)}, "shapes": {"w": (2,)}}
            writer.write_step(modes.TRAIN, step, step, 0, **fields, shards={"w": Shard((4,), str(rank))})
        writer.close()
    run = otel_ml.open_run(tmp_path / "run")
    assert (run.tensor("w").steps(), run.tensor("w").summary_steps(worker="worker_0")[-1]) == ([0, 200], 300)
    assert (run.non_finite_names(0), run.non_finite_names(200)) == ([], ["w"])
    shown = " ".join(cli("show", tmp_path / "run").out.split())
    assert "w train step 200 1 NaN of 4 values" in shown and "Tensors at step 200" in shown


def test_ranks_whose_global_steps_have_drifted_apart_are_matched_by_their_train_steps(tmp_path):
    for rank in (0, 1):
        writer = new_writer(tmp_path, worker=f"worker_{rank}", num_workers=2)
        for step in range(3):
            values, shard = np.array([step]), Shard((2,), str(rank), (rank,))
            fields = {"tensors": {"w": values}, "summaries": {"w": otel_ml.summarize(values)}}
            writer.write_step(
                modes.TRAIN, step, step + rank, 0, **fields, shapes={"w": (1,)}, shards={"w": shard}
            )
    run = otel_ml.open_run(tmp_path)
    assert run.steps("train") == run.tensor("w").steps() == [0, 1, 2]
    assert [run.tensor("w").value(step).tolist() for step in range(3)] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("shards", [1, [1], [[[4], 0, None]], [[[-4], "0", None]], [[[4], "0", "x"]]])
def test_a_shard_that_is_described_wrongly_is_damage(tmp_path, shards, warnings_said):
    write_ranks(tmp_path, 2)
    description = frames.describe(names=["w"], shapes=[[2]], shards=shards)
    file = tmp_path / "otel/workers/worker_0/summaries-000000.bin"
    file.write_bytes(frames.encode(frames.SUMMARIES, modes.TRAIN, description, bytes(200)))
    assert otel_ml.open_run(tmp_path).summary_names() == []
    assert ["is damaged" in each for each in warnings_said()] == [True]
