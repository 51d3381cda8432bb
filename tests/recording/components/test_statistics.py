"""`stats`, `print_stats`, the end of a run, `otel-ml show`, and the file that they share."""

import io
import json
import math

import pytest

import otel_ml
from otel_ml.cli import main
from otel_ml.recording.components import Component
from otel_ml.recording.components import record as record_call
from otel_ml.recording.components.table import verdict
from otel_ml.store import components
from tests.recorded import python

MILLISECOND = 10**6


def serve(name="serve", mode=None):
    """100 requests of 10 ms, of which the model takes 8, and fails in 5."""
    for number in range(100):
        whole = record_call(Component(name, mode=mode), 0, 10 * MILLISECOND, outer=None)
        record_call(Component("tokenize"), 0, MILLISECOND, outer=whole)
        record_call(
            Component("model"), 0, 8 * MILLISECOND, outer=whole, error="OSError" if number < 5 else None
        )


@pytest.mark.parametrize(
    ("took", "said"),
    [(8, "model takes 80% of the time of serve."), (1, "most of the time of serve is outside its stages.")],
)
def test_the_verdict_blames_a_stage_only_if_the_time_is_in_the_stages(record, took, said):
    with record() as recorded:
        whole = record_call(Component("serve"), 0, 10 * MILLISECOND, outer=None)
        record_call(Component("model"), 0, took * MILLISECOND, outer=whole)
    assert verdict(components.read(recorded.run)) == f"no call failed; {said}"


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (None, "no call failed; ensemble takes 90% of the time of serve, and tree 70%."),
        ("OSError", "tree failed in 1 of 1 call."),
    ],
)
def test_the_verdict_looks_inside_a_stage_that_holds_others(record, error, said):
    with record() as recorded:
        outer = None
        for name, took in ("serve", 10), ("ensemble", 9), ("tree", 7):
            outer = record_call(Component(name), 0, took * MILLISECOND, outer=outer, error=error)
    assert verdict(components.read(recorded.run)) == said


def printed(encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    otel_ml.print_stats(file=file, **options)
    return file.buffer.getvalue().decode(encoding).splitlines()


def test_the_same_figures_are_given_live_after_the_end_and_from_the_folder(record, capsys):
    with record() as recorded:
        assert otel_ml.stats() == {} and printed() == ["No component has been timed."]
        serve()
        live, table = otel_ml.stats(), printed()
    assert live["model"] == {
        "count": 100,
        "errors": 5,
        "duration": pytest.approx({"sum": 0.8, "p50": 0.008, "p95": 0.008, "p99": 0.008, "max": 0.008}),
        "share": pytest.approx(0.8),
        "pipeline": "serve",
        "mode": "predict",
        "histogram": {"0.00852": 100},
    }
    assert table == [
        "Components   calls errors   p50   p95   p99 share  1.0ms     10ms",
        "  serve        100      0  10ms  10ms  10ms  100%               █",
        "    model      100      5 8.0ms 8.0ms 8.0ms   80%              █",
        "    tokenize   100      0 1.0ms 1.0ms 1.0ms   10%  █",
    ]
    assert otel_ml.stats() == live
    main(["show", str(recorded.folder), "--json"])
    assert json.loads(capsys.readouterr().out)["components"] == live
    main(["show", str(recorded.folder)])
    assert "\n".join(table) in capsys.readouterr().out


def test_serving_figures_hold_inference_only_and_a_pipeline_can_be_picked(record):
    with record():
        serve(mode="train")
        serve()
        serve("other")
    model = otel_ml.stats()["model"]
    assert (model["count"], model["mode"], model["pipeline"], model["share"]) == (
        200,
        "predict",
        None,
        pytest.approx(0.8),
    )
    assert len(model["parts"]) == 3 and otel_ml.stats("other")["model"]["count"] == 100
    assert [line.split("  ")[0] for line in printed(pipeline="serve") if line[0] != " "] == [
        "Components, inference calls errors",
        "Components, training",
    ]


def test_any_name_stays_text_within_80_columns_on_any_terminal(record):
    with record():
        serve("\x1b[2J名" + "long " * 40)
    for encoding in ("utf-8", "ascii"):
        lines = printed(encoding)
        assert max(map(len, lines)) <= 80 and "\x1b" not in "".join(lines)
    assert lines[-1].endswith("#")


def test_the_end_of_a_run_with_no_steps_lists_its_components(tmp_path):
    script = """
        import otel_ml

        with otel_ml.component("serve"):
            for number in range(30):
                with otel_ml.component(f"stage {number}"):
                    pass
    """
    lines = python(script, tmp_path, OTEL_ML_ENABLED="true").stderr.splitlines()
    assert "no call failed" in lines[0] and "otel-ml show otel-ml-runs/" in lines[-1]
    assert "    and 23 more" in lines and max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    "damage",
    [
        lambda row: row.update(mode="other"),
        lambda row: row.update(errors="1"),
        lambda row: row.pop("duration"),
        lambda row: row["duration"].update(counts=[]),
        lambda row: row["duration"].update(offset=10**12),
        lambda row: row["duration"].update(min=0),
        lambda row: row["duration"].update(mean=math.nan),
    ],
)
def test_a_damaged_file_is_named_and_the_others_are_read(record, warnings_said, damage):
    with record() as recorded:
        serve()
    (path,) = recorded.folder.glob("otel/workers/*/components-*.json")
    document = json.loads(path.read_text())
    damage(document["components"][0])
    path.with_name("components-0.json").write_text(json.dumps(document))
    assert [row.count for row in components.read(recorded.run)] == [100] * 3
    assert "components-0.json is damaged" in warnings_said()[0]
