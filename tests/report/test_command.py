"""`otel-ml report` without a browser: its file, its numbers, and bad input."""

import base64
import html
import json
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import otel_ml
from otel_ml.cli import thinning
from otel_ml.cli.reporting import histories
from otel_ml.collections import modes
from otel_ml.store.notes import DROPPED, FAILURE, MEMORY, UPDATES, Note
from otel_ml.tensors import summarize
from tests.cli.runs import EPOCH, LOSS, block, weights, write_training_run, writer
from tests.recorded import ROOT
from tests.report.runs import write_full_run
from tests.s3_server import s3  # noqa: F401

CHART = re.compile(r'<h3>([^<]*)</h3><span class="note">[^<]*</span></figcaption><script[^>]*>(.*?)</script>')


class Written:
    def __init__(self, path):
        page = path.read_text(encoding="utf-8")
        self.body = page[page.index("<main>") : page.index("</main>")]
        self.text = html.unescape(re.sub(r"<script.*?</script>|<[^>]*>", " ", self.body))
        self.charts = {
            title: json.loads(data, object_hook=_array) for title, data in CHART.findall(self.body)[::-1]
        }


def _array(value):
    return np.frombuffer(base64.b64decode(value["base64"]), value["dtype"]) if "base64" in value else value


@pytest.fixture
def written(cli, tmp_path):
    def write(folder, *arguments):
        status, _, err = cli("report", folder, "--out", tmp_path / "page.html", *arguments)
        assert status == 0, err
        return Written(tmp_path / "page.html")

    return write


def test_it_writes_one_file_named_after_the_run(cli, training_run, tmp_path):
    status, out, _ = cli("report", training_run)
    assert (status, out) == (0, "No problem found.\nWrote first-report.html\n")
    assert [path.name for path in (tmp_path / "cwd").iterdir()] == ["first-report.html"]


def test_without_plotly_the_command_says_what_to_install(cli, training_run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    status, out, err = cli("report", training_run)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "extra `report`: pip install plotly" in err
    assert not list((tmp_path / "cwd").iterdir())


def test_without_plotly_a_notebook_still_gets_the_verdict_and_tables(training_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    shown = html.unescape(otel_ml.open_run(training_run)._repr_html_())
    assert all(words in shown for words in ("No problem found", "backward", "pip install plotly"))
    assert len(shown) < 100_000


def test_a_notebook_shows_the_attempt_that_was_opened_and_leaves_it_live(tmp_path):
    for run_id in ("early", "late"):
        writer(tmp_path, run_id=run_id, launch=run_id).close(finished=False)
    run = otel_ml.open_run(tmp_path, attempt=1)
    assert run._repr_html_().startswith("<p>Run <b>early</b>")
    assert run.dynamic_refresh


def test_the_times_are_those_recorded(written, training_run):
    words = " ".join(written(training_run).text.split())
    assert "backward 39% 800 ms 4.00 ms 4.00 ms 4.00 ms" in words
    assert "checkpoint 2% 40.0 ms 40.0 ms" in words
    assert "optimizer 0%" not in words


def test_an_evaluation_is_one_point_after_the_step_that_it_followed(written, training_run):
    train, evaluation = written(training_run).charts["Loss"]["curves"]
    assert np.array_equal(train["values"], LOSS)
    assert (evaluation["steps"], evaluation["values"].tolist()) == ([199], [5.5])


def test_a_distribution_matches_the_values(written, training_run):
    tensor = written(training_run).charts["Over time"]["tensors"][0]
    last = dict(zip(tensor["columns"], tensor["figures"][-len(tensor["columns"]) :], strict=True))
    values = weights(150)
    expected = np.percentile(values, [0, 5, 25, 75, 95, 100])
    assert [last[key] for key in ("min", "5%", "25%", "75%", "95%", "max")] == pytest.approx(
        expected, rel=0.03
    )
    counts = np.histogram(values, histories.BINS)[0]
    assert (tensor["counts"][-histories.BINS :] / 255) ** 2 == pytest.approx(counts / counts.max(), abs=0.12)


@given(arrays(float, st.integers(1, 400), elements=st.floats()), st.integers(2, 50))
def test_thinning_keeps_the_ends_the_extremes_and_the_first_nan(values, most):
    steps, kept = thinning.thin(np.arange(len(values)), values, most)
    assert len(steps) <= 1.5 * most + 2
    assert np.array_equal(kept, values[steps], equal_nan=True)
    assert {0, len(values) - 1, *np.flatnonzero(~np.isfinite(values))[:1]} <= set(steps)
    finite = np.sort(values[np.isfinite(values)])
    assert {*finite[:1], *finite[-1:]} <= set(kept)


def test_a_long_run_is_thinned_but_keeps_every_lone_spike(written, tmp_path):
    loss = np.random.default_rng(0).uniform(1, 2, 100_000)
    loss[[777, 31_313, 99_001]] = 9, 0.01, 30
    run = writer(tmp_path / "run")
    run.append_steps(
        block(modes.TRAIN, np.where(np.arange(100_000) == 4321, 900, 10), scalars={"loss": loss})
    )
    usual, odd = (
        summarize(weights(0)),
        {333: summarize(weights(0) * 50), 601: summarize(np.array([np.inf, 0.1]))},
    )
    for step in range(1000):
        run.write_step(
            modes.TRAIN, step, step, EPOCH, summaries={"gradient/Net_fc.weight": odd.get(step, usual)}
        )
    run.close()
    charts = written(tmp_path / "run").charts
    steps = charts["Loss"]["curves"][0]["steps"]
    assert len(steps) < 2100 and {777, 31_313, 99_001} <= set(steps)
    assert 4321 in charts["Step time"]["curves"][0]["steps"]
    steps = charts["Over time"]["tensors"][0]["steps"]
    assert len(steps) == 200 and {0, 333, 601, 999} <= set(steps)
    cells = charts["Gradient size"]["cells"]
    assert (np.isnan(cells).sum(), (cells > 1).sum()) == (1, 1)


def test_what_there_is_no_room_for_is_owned_up_to(written, tmp_path, monkeypatch):
    monkeypatch.setattr(histories, "_MOST_TENSORS", 2)
    run = writer(tmp_path / "run")
    run.append_steps(block(modes.TRAIN, [10] * 3, scalars={f"s{number}": range(3) for number in range(305)}))
    run.write_step(
        modes.TRAIN, 0, 0, EPOCH, summaries={f"t{number}": summarize(weights(0)) for number in range(5)}
    )
    run.close()
    text = written(tmp_path / "run").text
    assert "lack of room: 5 scalars" in text and "numbers: 3 tensors" in text


@pytest.mark.parametrize(
    ("finished", "words"), [(True, "Nothing was recorded"), (False, "Nothing is recorded yet")]
)
def test_an_empty_run_is_not_called_healthy(written, tmp_path, finished, words):
    writer(tmp_path / "run").close(finished)
    text = written(tmp_path / "run").text
    assert words in text and "Too little was recorded" in text


def test_a_live_run_is_shown_as_far_as_it_has_come(written, tmp_path):
    run = writer(tmp_path / "run")
    run.append_steps(block(modes.TRAIN, [10], scalars={"loss": 2.0}))
    page = written(tmp_path / "run")
    run.close()
    assert "Still running" in page.text
    assert page.charts["Loss"]["curves"][0]["values"].tolist() == [2.0]


@pytest.mark.parametrize("stream", ["steps", "summaries", "notes", "components", "hyperparameters"])
def test_damage_is_named_and_the_rest_is_shown(written, tmp_path, stream):
    (file,) = (write_full_run(tmp_path / "run") / "otel/workers/worker_0").glob(f"{stream}*")
    file.write_bytes(file.read_bytes()[:-20])
    page = written(tmp_path / "run")
    assert f"only what is whole was read: otel/workers/worker_0/{file.name}" in page.text
    assert {"Loss", "Over time"} <= page.charts.keys()


def noted(folder, *notes):
    run = writer(folder)
    run.append_steps(block(modes.TRAIN, [10] * 200, scalars={"loss": LOSS}))
    run.append_notes([Note(kind, "train", step, EPOCH, data) for step, (kind, data) in enumerate(notes)])
    run.close()
    return folder


def test_a_crash_is_the_verdict_where_no_rule_found_anything(written, tmp_path):
    failure = {"cause": "exception", "error": "ValueError", "message": "<bad> batch", "phase": "data"}
    text = written(noted(tmp_path / "run", (FAILURE, failure), (DROPPED, {"traces": 7}))).text
    assert "The run ended in an error" in text
    assert "ValueError in data of train step 0: <bad> batch" in text
    assert "7 spans not delivered" in text


def test_notes_of_the_wrong_form_are_passed_over(written, tmp_path):
    ratios = [(UPDATES, {"ratios": each}) for each in (None, [1], {"a": "b"}, {"a": 1e300, "b": np.nan})]
    sizes = [(MEMORY, {"resident": each, "accelerators": {"x": each}}) for each in ("big", None, np.inf, -1)]
    assert written(noted(tmp_path / "run", *ratios, *sizes)).charts["Update ratio"]["names"] == ["a", "b"]


def test_it_takes_the_rules_that_check_takes(written, tmp_path):
    run = write_full_run(tmp_path / "run")
    assert "non_finite" in written(run).text
    assert "non_finite" not in written(run, "--rules", "non_finite=off").text


@pytest.mark.parametrize(
    "run", sorted((ROOT / "tests/data/smdebug/runs").iterdir()), ids=lambda path: path.name
)
def test_each_of_smdebugs_runs_has_its_tensors_shown(written, run):
    shown = {tensor["name"] for tensor in written(run).charts["Over time"]["tensors"]}
    assert shown and shown <= set(otel_ml.open_run(run).tensor_names())


def test_a_run_on_s3(written, cli, s3):  # noqa: F811
    url = write_training_run(f"s3://{s3.name}/runs/first")
    assert written(url).charts["Gradient size"]["steps"] == [0, 50, 100, 150]
    assert "The tensors agree at the 4 steps" in cli("compare", url, url).out


def test_bad_paths_are_refused_in_one_line(cli, training_run):
    for arguments, cause in (
        (["nowhere"], "does not exist"),
        ([training_run, "-o", training_run / "x"], "inside the run"),
    ):
        status, _, err = cli("report", *arguments)
        assert (status, err.count("\n")) == (2, 1)
        assert cause in err


def test_a_pool_that_dismisses_an_idle_worker_is_no_mishap(written, tmp_path):
    first, child = writer(tmp_path / "run"), writer(tmp_path / "run", worker="worker_0-12")
    first.append_steps(block(modes.TRAIN, [10] * 200, scalars={"loss": LOSS}))
    child.append_notes([Note(FAILURE, None, None, EPOCH, {"cause": "signal", "error": "SIGTERM"})])
    child.close()
    first.close()
    text = written(tmp_path / "run").text
    assert "No problem found" in text and "SIGTERM" not in text
