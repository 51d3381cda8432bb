"""`otel-ml compare` on times with the noise of a shared machine, which is simulated so that it repeats."""

import itertools
import json

import numpy as np
import pytest

from otel_ml.collections import modes
from otel_ml.store import components
from otel_ml.store.notes import LOAD, Note
from otel_ml.tensors import summarize
from tests.cli.runs import EPOCH, MS, block, writer

STEPS = 300
WORK = {"data": 1.0, "forward": 3.0, "backward": 6.0, "optimizer": 2.0}
EVERY_TENTH = np.arange(STEPS) % 10 == 0


def machine(seed, speed=1.0, interruptions=0.0, work=WORK):
    """Milliseconds for each part. The longer one is, the likelier it is interrupted."""
    random = np.random.default_rng(seed)
    times = {}
    for name, usual in work.items():
        own = usual * speed * random.uniform(0.95, 1.05) * random.lognormal(0, 0.08, STEPS)
        times[name] = own + 4 * random.poisson(interruptions * own / 4)
        times[name][0] *= 50  # It compiles.
    return times


def steady(**work):
    return {name: usual + np.random.default_rng(0).exponential(0.02, STEPS) for name, usual in work.items()}


def plus(times, **extra):
    return {name: times.get(name, 0) + extra.get(name, 0) for name in times | extra}


@pytest.fixture
def judge(cli, tmp_path):
    """The status under a limit of 5%, and the parts that are called slower."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def save(ranks, as_components, own_share=None):
        folder = next(folders)
        for rank, times in enumerate(ranks if isinstance(ranks, list) else [ranks]):
            run, total = writer(folder, worker=f"worker_{rank}"), sum(times.values())
            if as_components:
                calls = {"serve": total, **times}
                rows = [
                    components.ComponentStats("serve", name, "predict", 0, summarize(each / 1e3))
                    for name, each in calls.items()
                ]
                run.write_file(components.file_of("worker_0", "0"), components.encode(rows))
            else:
                table = block(modes.TRAIN, [0] * STEPS)
                table.durations = (total * MS).astype(int)
                table.phases = {
                    name: np.where(each > 0, each * MS, -1).astype(int) for name, each in times.items()
                }
                run.append_steps(table)
            if own_share:
                run.append_notes([Note(LOAD, "train", 0, EPOCH, {"own_share": own_share})])
            run.close()
        return folder

    def compare(before, after, as_components=False, own_share=None):
        runs = save(before, as_components), save(after, as_components, own_share)
        status, out, _ = cli("compare", *runs, "--fail-over", "5%", "--json")
        found = json.loads(out)
        parts = {each["name"]: each for each in found["components"]} or found["modes"]["train"]["phases"]
        return status, {name for name, part in parts.items() if part["verdict"] == "slower"} - {"serve"}

    return compare


both_ways = pytest.mark.parametrize("as_components", [False, True])
machines = pytest.mark.parametrize(("speed", "interruptions"), [(1, 0), (2.2, 0), (0.6, 0), (1.3, 0.3)])


@both_ways
@machines
def test_the_machine_alone_is_no_slowdown(judge, as_components, speed, interruptions):
    for seed in range(3):
        assert judge(machine(seed), machine(10 + seed, speed, interruptions), as_components) == (0, set())


@both_ways
@machines
@pytest.mark.parametrize("extra", [5.0, 80.0 * EVERY_TENTH], ids=["always", "at times"])
def test_a_slower_part_is_named_whatever_the_machine_does(judge, as_components, speed, interruptions, extra):
    after = plus(machine(1, speed, interruptions), data=extra)
    assert judge(machine(0), after, as_components) == (1, {"data"})


@both_ways
def test_steady_times_show_a_small_change(judge, as_components):
    assert judge(steady(data=2, model=10), steady(data=2, model=10.8), as_components) == (1, {"model"})


@both_ways
def test_steady_parts_are_not_excused_by_slowing_alike(judge, as_components):
    assert judge(steady(a=5, b=10), steady(a=6, b=12), as_components) == (1, {"a", "b"})


def test_a_lone_steady_component_with_a_slow_first_call(judge):
    before, after = (plus(steady(model=time), model=500.0 * (np.arange(STEPS) == 0)) for time in (10, 11.5))
    assert judge(before, after, as_components=True) == (1, {"model"})


def test_a_step_without_phases(judge):
    assert judge(steady(other=10), steady(other=11)) == (1, {"other"})


def test_a_slowdown_that_begins_halfway(judge):
    before = steady(data=4, model=6)
    assert judge(before, plus(before, data=3.0 * (np.arange(STEPS) > STEPS / 2))) == (1, {"data"})


def test_a_larger_model_is_not_taken_for_the_machine(judge):
    before = machine(0, work={**WORK, "other": 0.3})
    larger = machine(1, work={"data": 1, "forward": 6, "backward": 12, "optimizer": 4, "other": 0.3})
    assert judge(before, larger) == (1, {"forward", "backward", "optimizer"})


def test_waiting_for_a_core_excuses_long_phases(judge):
    """The short ones slip between the interruptions, and so do not show them."""
    before = machine(0, work={"data": 0.05, "forward": 30, "backward": 60, "other": 0.3})
    after = machine(1, work={"data": 0.05, "forward": 90, "backward": 180, "other": 0.3})
    assert judge(before, after)[0] == 1
    assert judge(before, after, own_share=0.3) == (0, set())


@both_ways
def test_a_lone_hiccup_is_no_slowdown(judge, as_components):
    after = plus(machine(1), data=5000.0 * (np.arange(STEPS) == 150))
    assert judge(machine(0), after, as_components) == (0, set())


def test_a_rare_phase_is_judged_by_the_steps_that_have_it(judge):
    saves = np.isin(np.arange(STEPS), [149, 299])
    before, after = (plus(machine(seed), checkpoint=time * saves) for seed, time in enumerate([100.0, 900.0]))
    assert judge(before, after) == (1, {"checkpoint"})


def test_time_that_moves_to_a_newly_marked_phase_fails_nothing(judge):
    assert judge(steady(model=5, other=6), steady(model=5, data=5, other=1))[0] == 0


def test_a_slow_rank_is_judged_by_its_own_phase_and_not_by_the_others_waiting(judge):
    even = steady(data=1, model=9, wait=0.1)
    assert judge([even, even], [plus(even, wait=5), plus(even, data=5)]) == (1, {"data"})


def test_what_took_longer_in_all_is_not_called_faster(judge, cli, tmp_path):
    judge(steady(model=5, other=6), plus(steady(model=5, other=3), other=2000.0 * (np.arange(STEPS) == 50)))
    train = json.loads(cli("compare", tmp_path / "0", tmp_path / "1", "--json").out)["modes"]["train"]
    assert train["step"]["b"] > train["step"]["a"]
    assert (train["step"]["verdict"], train["phases"]["other"]["verdict"]) == ("same", "same")
