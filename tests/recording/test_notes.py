import math

import otel_ml
from otel_ml.recording import active
from otel_ml.store import frames, layout


def test_a_steps_note_gets_its_mode_and_number_and_a_loose_one_none(record):
    with record() as recorded:
        for number in range(3):
            with otel_ml.step("eval"):
                if number == 1:
                    active.run.current().note("odd", kind="a key like any other", value=math.inf)
        active.run.recorder.note("loose", {"size": 2})
    (odd,), (loose,) = recorded.run.notes("odd"), recorded.run.notes("loose", "worker_0")
    assert (odd.mode, odd.step, odd.data) == ("eval", 1, {"kind": "a key like any other", "value": math.inf})
    assert (loose.mode, loose.step, loose.data) == (None, None, {"size": 2})
    assert odd.time < loose.time


def test_a_step_with_an_event_is_traced_off_schedule(record):
    with record(trace_interval=100) as recorded:
        for number in range(5):
            with otel_ml.step():
                if number == 3:
                    active.run.current().event("odd", {"size": 2})
    assert recorded.traced() == [0, 3]
    assert [event["name"] for span in recorded.spans for event in span.get("events", ())] == ["odd"]


def test_a_malformed_note_costs_only_its_frame(record, warnings_said):
    with record() as recorded, otel_ml.step():
        active.run.current().note("odd")
    path = recorded.folder / layout.segment_file("worker_0", "notes", 0)
    bad = frames.encode(frames.NOTES, otel_ml.modes.GLOBAL, frames.describe(notes=[["odd", 1]]))
    path.write_bytes(bad + path.read_bytes())
    assert len(list(recorded.run.notes("odd"))) == 1
    assert "wrong form" in warnings_said()[0]
