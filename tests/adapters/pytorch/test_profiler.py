import json
from pathlib import Path

import pytest
import torch
from torch.profiler import profile, schedule

import otel_ml
from tests.adapters.pytorch.nets import data, evaluate, loader, setup, train

PHASES = ["data", "forward", "forward", "backward", "optimizer"]


def markers(path):
    """Each step's marker in order, with the phases inside it."""
    events = sorted(json.loads(Path(path).read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    events = [event for event in events if event.get("cat") == "user_annotation"]
    phases = [event for event in events if event["name"] in {*PHASES, "augment"}]
    return [
        (step["name"], [each["name"] for each in phases if 0 <= each["ts"] - step["ts"] <= step["dur"]])
        for step in events
        if " step " in step["name"]
    ]


def profiled(work, folder):
    with profile() as profiler:
        work()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    return markers(folder / "trace.json")


def test_each_step_that_we_find_has_one_marker_with_its_phases(record, tmp_path):
    with record():
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(30))

        def work():
            train(model, optimizer, criterion, loader(3))
            evaluate(model, criterion, loader(2))
            train(model, optimizer, criterion, [data()] * 2)

        found = profiled(work, tmp_path)
    assert found == [
        ("train step 30", PHASES[1:]),
        *((f"train step {number}", PHASES) for number in (31, 32)),
        *((f"eval step {number}", PHASES[1:3]) for number in (0, 1)),
        *((f"train step {number}", PHASES[1:]) for number in (33, 34)),
    ]


def test_micro_batches_share_a_marker(record, tmp_path):
    def work():
        model, optimizer, criterion = setup()
        for index, (x, y) in enumerate(loader(6)):
            criterion(model(x), y).backward()
            if index % 3 == 2:
                optimizer.step()

    with record():
        found = profiled(work, tmp_path)
    assert [(name, phases.count("backward")) for name, phases in found] == [
        ("train step 0", 3),
        ("train step 1", 3),
    ]


@pytest.mark.parametrize("instrument", [True, False])
def test_steps_and_phases_that_are_marked_by_hand(record, tmp_path, instrument):
    def work():
        for _ in otel_ml.steps(range(2)):
            with otel_ml.phase("augment"):
                torch.ones(2).sum()
        with otel_ml.step("eval"), otel_ml.phase("forward"):
            torch.ones(2).sum()

    with record(instrument=instrument) as recorded:
        found = profiled(work, tmp_path)
    assert found == [
        ("train step 0", ["augment"]),
        ("train step 1", ["augment"]),
        ("eval step 0", ["forward"]),
    ]
    assert all(recorded.phases()["augment"] > 0)


def test_a_schedule_that_stops_and_starts_in_the_middle_of_our_steps(record, tmp_path):
    cycles = []

    def save(profiler):
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        cycles.append([name for name, _ in markers(tmp_path / "trace.json")])

    with record(), profile(schedule=schedule(wait=1, warmup=1, active=2), on_trace_ready=save) as profiler:
        model, optimizer, criterion = setup()
        for x, y in loader(8):
            criterion(model(x), y).backward()
            optimizer.step()
            profiler.step()
    assert cycles == [["train step 2", "train step 3"], ["train step 6", "train step 7"]]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("asked", "expected"), [("25-27", [25, 26, 27]), ("29-40", [29]), (0, [0])])
def test_steps_are_profiled_on_request_and_their_spans_name_the_file(record, by_hand, asked, expected):
    with record(profile_steps=asked, trace_interval=1000) as recorded:
        train(*setup(), otel_ml.steps(loader(30)) if by_hand else loader(30))
    files = {span["ml.step"]: span["ml.profile.file"] for span in recorded.spans if "ml.profile.file" in span}
    (path,) = recorded.folder.glob("profiles/*/*")
    assert files == dict.fromkeys(expected, str(path))
    assert [name for name, _ in markers(path)] == [f"train step {number}" for number in expected]


def test_the_programs_own_profiler_is_left_alone(record, tmp_path, warnings_said):
    with record(profile_steps="1-2") as recorded:
        assert len(profiled(lambda: train(*setup(), loader(4)), tmp_path)) == 4
    assert ["own profiler" in each for each in warnings_said()] == [True]
    assert not (recorded.folder / "profiles").exists()


@pytest.mark.parametrize("asked", ["0-6", "1-6", "2-3"])
def test_the_programs_own_schedule_is_left_alone_while_it_waits_and_warms_up(
    record, tmp_path, warnings_said, asked
):
    with record(profile_steps=asked) as recorded:
        model, optimizer, criterion = setup()
        with profile(schedule=schedule(wait=2, warmup=1, active=2, repeat=1)) as profiler:
            for x, y in loader(8):
                criterion(model(x), y).backward()
                optimizer.step()
                profiler.step()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert [name for name, _ in markers(tmp_path / "trace.json")] == ["train step 3", "train step 4"]
    assert ["own profiler" in each for each in warnings_said()] == [True]
    assert not (recorded.folder / "profiles").exists()


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("own", [profile, torch.autograd.profiler.profile])
def test_ours_ends_when_the_program_starts_its_own(record, tmp_path, warnings_said, own, by_hand):
    with record(profile_steps="1-6") as recorded:
        parts, marked = setup(), otel_ml.steps if by_hand else iter
        train(*parts, marked(loader(3)))
        with own() as profiler:
            train(*parts, marked(loader(2)))
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        train(*parts, marked(loader(3)))
    assert [name for name, _ in markers(tmp_path / "trace.json")] == ["train step 3", "train step 4"]
    (path,) = recorded.folder.glob("profiles/*/*")
    assert [name for name, _ in markers(path)] == ["train step 1", "train step 2"]
    assert [span["ml.step"] for span in recorded.spans if "ml.profile.file" in span] == [1, 2]
    assert ["ends early" in each for each in warnings_said()] == [True]


@pytest.mark.parametrize("value", ["5-3", "soon", "-1", "1-2-3", 1.5])
def test_a_bad_range_is_refused(value):
    with pytest.raises(otel_ml.SettingError, match=r"profile_steps.*100-105"):
        otel_ml.init(profile_steps=value)
