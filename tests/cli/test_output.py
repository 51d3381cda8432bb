"""What the commands write to a terminal, a pipe, or an output that is closed."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys

import pytest

from otel_ml.collections import modes
from otel_ml.store.notes import FAILURE, Note
from tests.cli.runs import EPOCH, block, writer
from tests.otlp_server import receiver  # noqa: F401

pty = pytest.importorskip("pty")

NAME = "精度 é \x1b[2J\r"
ESCAPED = "\\x1b[2J\\r"
COMMAND = [sys.executable, "-m", "otel_ml"]
PLAIN = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS")}


def write(folder, finished=True):
    """A run with a finding, in which everything that a user names is awkward."""
    run = writer(folder, run_id=NAME)
    run.write_hyperparameters({NAME: f"{NAME}{folder.name}"})
    losses = [1.0] * 20 + [math.nan] * 10
    run.append_steps(block(modes.TRAIN, [10] * 30, {NAME: 3, "data": 1}, {"loss": losses, NAME: range(30)}))
    run.append_notes(
        [Note(FAILURE, "train", 29, EPOCH, {"cause": "exception", "error": NAME, "message": NAME})]
    )
    run.close(finished)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    parent = tmp_path_factory.mktemp("output")
    for name in ("a", "b", "live"):
        write(parent / name, finished=name != "live")
    return parent


def start(words, runs, variables=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    environment = {**PLAIN, "TERM": "xterm", **dict(variables)}
    return subprocess.Popen([*COMMAND, *words.split()], cwd=runs, env=environment, **streams)


def finish(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def on_a_terminal(words, runs, variables=()):
    """Stdout, which is a pipe, and what the terminal got as stderr."""
    ours, theirs = pty.openpty()
    process = start(words, runs, variables, stderr=theirs)
    os.close(theirs)
    seen = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            seen += more
    return finish(process)[1], seen.decode()


@pytest.mark.parametrize("words", ["show a", "check a", "compare a b", "export a --to csv"])
def test_in_a_pipe_there_is_only_the_result_and_names_stay_text(cli, runs, words, monkeypatch):
    monkeypatch.chdir(runs)
    _, out, err = cli(*words.split())
    assert not err and all(line.isprintable() for line in out.split("\n"))
    assert words.startswith("export") or ("精度 é" in out and ESCAPED in out)


@pytest.mark.parametrize("words", ["show a", "check a", "compare a b"])
def test_json_is_ascii_and_gives_names_back_whole(cli, runs, words, monkeypatch):
    monkeypatch.chdir(runs)
    _, out, err = cli(*words.split(), "--json")
    document = json.loads(out, parse_constant=pytest.fail)
    assert out.isascii() and not err and document.get("a", document)["run_id"] == NAME


@pytest.mark.parametrize("words", ["check a", "compare a b", "replay a --endpoint {}"])
def test_a_terminal_gets_a_bar_that_is_wiped(runs, words, receiver, training_run):  # noqa: F811
    words = (
        words.format(receiver.endpoint).replace(" a", f" {training_run}").replace(" b", f" {training_run}")
    )
    out, seen = on_a_terminal(words, runs, {"COLUMNS": "44"})
    *bars, wiped, rest = seen.split("\r")
    assert bars and all("%" in bar and len(bar) < 44 for bar in bars) and wiped.isspace() and not rest
    assert out and b"\r" not in out and "\x1b" not in seen


@pytest.mark.parametrize("variables", [{"NO_COLOR": "1"}, {"TERM": "dumb"}], ids=str)
def test_a_plain_terminal_gets_no_bar(runs, variables):
    out, seen = on_a_terminal("check a", runs, variables)
    assert b"non_finite" in out and not seen


@pytest.mark.parametrize("words", ["show {}", "check {}", "compare {0} {0}", "check --help"])
def test_text_follows_a_narrow_terminal(cli, training_run, words, monkeypatch):
    monkeypatch.setenv("COLUMNS", "56")
    lines = cli(*words.format(training_run).split()).out.splitlines()
    pasted = (str(training_run), "  otel-ml check")
    assert max(len(line) for line in lines if not any(each in line for each in pasted)) <= 56


@pytest.mark.parametrize(
    ("variables", "encoding", "name"),
    [
        ({"PYTHONIOENCODING": "cp1252"}, "cp1252", "\\u7cbe\\u5ea6 é"),
        ({"PYTHONIOENCODING": "ascii"}, "ascii", "\\u7cbe\\u5ea6 \\xe9"),
        ({"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}, "ascii", "\\u7cbe\\u5ea6 \\xe9"),
    ],
)
def test_any_encoding_gets_charts_and_names(runs, variables, encoding, name):
    status, out, err = finish(start("show a", runs, variables))
    assert (status, err) == (0, b"")
    assert "####" in out.decode(encoding) and name in out.decode(encoding) and b"\\u25" not in out


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("--help", 0),
        ("show a", 0),
        ("check a", 1),
        ("check live --follow", 1),
        ("export a --to perfetto -o -", 0),
    ],
)
def test_a_reader_that_has_gone_changes_no_status(runs, words, status):
    reading, writing = os.pipe()
    os.close(reading)
    process = start(words, runs, stdout=writing)
    os.close(writing)
    assert finish(process) == (status, None, b"")


@pytest.mark.parametrize(("words", "closed", "status"), [("check a", 1, 1), ("show missing", 2, 2)])
def test_a_closed_stream_sends_nothing_to_the_other(runs, words, closed, status):
    assert finish(start(words, runs, preexec_fn=lambda: os.close(closed))) == (status, b"", b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line(runs):
    with open("/dev/full", "wb") as full:
        assert finish(start("show a", runs, stdout=full)) == (2, None, b"otel-ml: No space left on device\n")


def test_a_dash_is_stdout(runs):
    status, out, err = finish(start("export a --to perfetto --out -", runs))
    assert (status, err) == (0, b"") and json.loads(out)["otherData"]["run_id"] == NAME
    status, out, err = finish(start("export a --to csv --out -", runs))
    assert (status, out) == (2, b"") and b"must be a folder" in err and not (runs / "-").exists()


@pytest.mark.parametrize(("words", "stream", "status"), [("missing", "stderr", 130), ("live", "stdout", 1)])
def test_ctrl_c_leaves_no_traceback(runs, words, stream, status):
    """While it follows a run, that is how one asks for the verdict so far."""
    process = start(
        f"check {words} --follow", runs, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert getattr(process, stream).readline()
    process.send_signal(signal.SIGINT)
    assert finish(process)[::2] == (status, b"")
