"""On a real server. A relay in front of it plays the network."""

import contextlib
import os
import random
import re
import select
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import otel_ml
from otel_ml import FileReader, get_collection_files, list_s3_objects, load_collections, open_run
from otel_ml.collections import modes
from otel_ml.store import errors, spool, uploader
from otel_ml.store.s3 import S3Folder
from tests.smdebug_oracle import DATA
from tests.store.samples import block, new_writer, snapshot, weights, write_run, write_step


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    state = "up"  # Or "down", which drops connections, or "hanging", which never answers.
    refusals = 0

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.target)) as server, contextlib.suppress(OSError):
            while True:
                for ready in select.select([client, server], [], [])[0]:
                    data = ready.recv(1 << 16)
                    self.refusals += self.state != "up"
                    if not data or self.state == "down":
                        return
                    if self.state == "up":
                        (server if ready is client else client).sendall(data)


@pytest.fixture
def relay(s3, monkeypatch):
    with Relay(("127.0.0.1", 0), None) as relay:
        relay.target = s3.port
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_address[1]}")
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture(autouse=True)
def spools(tmp_path, monkeypatch, s3):
    folder = tmp_path / "spools"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def uploads(monkeypatch):
    """The name and size of each object that is put, in order."""
    seen, put = [], S3Folder.put
    monkeypatch.setattr(
        S3Folder, "put", lambda self, name, data: (put(self, name, data), seen.append((name, len(data))))
    )
    return seen


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_s3_holds_what_a_disk_would(s3, tmp_path, spools, uploads, caplog):
    writer = write_run(f"{s3.url}/a/run/")
    write_run(tmp_path / "run")
    assert writer.location == f"{s3.url}/a/run"
    assert s3.keys() == sorted(f"a/run/{name}" for name in snapshot(tmp_path / "run"))
    run = open_run(writer.location)
    assert (run.finished, run.hyperparameters, run.tensor_names(collection="weights")) == (
        True,
        {"lr": 0.1},
        ["weight"],
    )
    assert np.array_equal(run.tensor("weight").value(2), weights(2))
    assert (run.tensor("gradient").summary(2).max, run.scalars("loss")[0].tolist()) == (8, [0, 1, 2])
    assert [name[0] for name, _ in uploads if name.startswith(("events", "index"))] == ["e", "i"] * 3
    assert not os.listdir(spools)
    assert not caplog.records


def test_a_run_of_smdebugs_and_single_files(s3):
    local = DATA / "runs/torch_two_workers"
    for name, data in snapshot(local).items():
        s3.client.put_object(Bucket=s3.name, Key=name, Body=data)
    run, expected = open_run(s3.url), open_run(local)
    assert (run.steps(), run.workers(), run.collections()) == (
        expected.steps(),
        expected.workers(),
        expected.collections(),
    )
    np.testing.assert_equal(
        run.scalars("loss", worker="worker_1"), expected.scalars("loss", worker="worker_1")
    )
    assert list(map(load_collections, get_collection_files(s3.url))) == list(
        map(load_collections, get_collection_files(local))
    )
    name = s3.keys("events")[0]
    np.testing.assert_equal(*(list(FileReader(f"{root}/{name}").read_tensors()) for root in (s3.url, local)))
    assert write_run(s3.url).location == f"{s3.url}/attempts/2"


def test_listing_past_a_thousand_keys(s3):
    keys = [f"run/index/000000000/{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: s3.client.put_object(Bucket=s3.name, Key=key, Body=b""), keys))
    assert list_s3_objects(s3.name, "run/") == (keys, keys[-1])
    assert list_s3_objects(s3.name, "run/", start_after_key=keys[1004]) == (keys[1005:], keys[-1])
    s3.client.put_object(Bucket=s3.name, Key="run/other", Body=b"")
    assert list_s3_objects(s3.name, "run/index", start_after_key="run/inde") == (keys, keys[-1])
    assert list_s3_objects(s3.name, "none") == ([], None)


def test_racing_launches_and_a_reused_id(s3):
    def launch(number):
        return write_run(
            f"{s3.url}/run", 1, launch=str(number % 2), worker=f"worker_{number // 2}", num_workers=2
        )

    with ThreadPoolExecutor(4) as pool:
        places = [writer.location for writer in pool.map(launch, range(4))]
    assert places[0] == places[2] != places[1] == places[3]
    assert all(open_run(f"{s3.url}/run", number).finished for number in (1, 2))
    assert launch(0).location == f"{s3.url}/run/attempts/3"
    assert not open_run(f"{s3.url}/run").finished


def test_a_live_run_and_a_step_that_grows_after_its_upload(s3, spools):
    writer = new_writer(f"{s3.url}/run")
    write_step(writer, 0)
    writer.flush()
    eventually(lambda: s3.keys("run/index") and not list(spools.glob("*/events/*")))
    run = open_run(f"{s3.url}/run")
    assert (run.steps(), run.tensor("loss").value(0), run.finished) == ([0], 0, False)
    write_step(writer, 2)
    write_step(writer, 1)
    writer.write_step(modes.TRAIN, 0, 0, 0, tensors={"late": np.ones(1)})
    writer.close()
    assert run.finished
    assert (run.tensor_names(step=0), run.steps()) == (["gradient", "late", "loss", "weight"], [0, 1, 2])
    assert (run.tensor("late").value(0), run.tensor("weight").value(0).max()) == (1, 6)
    assert run.step_table().steps.tolist() == [0, 1, 2]


def test_appended_files_go_up_in_bounded_segments(s3, spools, uploads):
    writer = new_writer(f"{s3.url}/run")
    for first in range(0, 80_000, 2000):
        writer.append_steps(block(range(first, first + 2000)))
        writer.flush()
    eventually(lambda: len(list(spools.glob("*/otel/workers/*/*"))) <= 1)
    writer.close()
    assert max(size for _, size in uploads) < 2 * spool.SEGMENT_BYTES
    assert len(s3.keys("run/otel/workers")) > 5
    assert open_run(f"{s3.url}/run").step_table().steps.tolist() == list(range(80_000))


def test_a_large_file_goes_up_in_parts(s3, monkeypatch, uploads):
    monkeypatch.setattr(uploader, "PART_BYTES", 5 << 20)
    large = np.random.default_rng(0).random(700_000)
    writer = new_writer(f"{s3.url}/run")
    writer.write_step(modes.TRAIN, 0, 0, 0, tensors={"large": large})
    writer.close()
    assert max(size for _, size in uploads) < 1000
    assert np.array_equal(open_run(f"{s3.url}/run").tensor("large").value(0), large)


@pytest.mark.parametrize("away_from", [0, 1])
def test_the_server_goes_away_and_comes_back(s3, relay, spools, away_from):
    before = random.getstate()
    writer = new_writer(f"{s3.url}/run")
    for step in range(away_from):
        write_step(writer, step)
        writer.flush()
        eventually(lambda: s3.keys("run/index"))
    relay.state = "down"
    for step in range(away_from, 4):
        write_step(writer, step)
    eventually(lambda: writer.flush() or relay.refusals > 3)
    relay.state = "up"
    writer.close()
    run = open_run(f"{s3.url}/run")
    assert (run.attempts(), run.finished, run.tensor("loss").values()) == (
        [1],
        True,
        {0: 0, 1: 0.5, 2: 1, 3: 1.5},
    )
    assert not os.listdir(spools)
    assert random.getstate() == before


@pytest.mark.parametrize("state", ["down", "hanging"])
def test_what_cannot_be_sent_stays_spooled_as_a_run(s3, relay, caplog, state):
    relay.state = state
    write_run(f"{s3.url}/run", upload_timeout=0.3)
    run = open_run(re.search(r"the rest stays in (\S+)", caplog.text)[1])
    assert (run.finished, run.steps(), run.step_table().steps.tolist()) == (True, [0, 1, 2], [0, 1, 2])
    assert not s3.keys()


def test_a_refusal_is_not_retried_until_the_deadline(s3, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    write_run(f"{s3.url}/run", upload_timeout=10_000)
    assert "SignatureDoesNotMatch" in caplog.messages[-1]
    with pytest.raises(errors.RunUnreachable):
        open_run(f"{s3.url}/run")


def test_a_reader_does_not_take_an_outage_for_damage(s3, relay, caplog):
    write_run(f"{s3.url}/run")
    run = open_run(f"{s3.url}/run")
    loss = run.tensor("loss")
    relay.state = "down"
    for ask in (loss.values, run.step_table):
        with pytest.raises(errors.RunUnreachable):
            ask()
    relay.state = "up"
    assert list(loss.values()) == run.step_table().steps.tolist() == [0, 1, 2]
    assert not caplog.records


def test_missing_and_foreign_prefixes(s3):
    write_run(f"{s3.url}/runs/one", steps=1)
    for url in (f"{s3.url}/run", f"{s3.url}-missing/run"):
        with pytest.raises(errors.RunNotFound):
            open_run(url)
    with pytest.raises(errors.NotARun, match=f"newest is {s3.url}/runs/one"):
        open_run(f"{s3.url}/runs")


def test_a_started_writer_with_nothing_to_write_makes_no_request(s3, relay, spools):
    relay.state = "down"
    writer = new_writer(f"{s3.url}/run")
    writer.start()
    writer.close()
    assert (relay.refusals, os.listdir(spools)) == (0, [])


def test_without_boto3(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(OSError, match=r"otel-ml\[s3\]"):
        write_run(s3.url)


def test_a_fork_and_a_first_write_at_exit_when_no_thread_can_start(s3):
    code = """
import atexit, os, sys, threading
from tests.store.samples import new_writer, write_run, write_step

def refuse(_):
    raise RuntimeError("can't create new thread at interpreter shutdown")

def at_exit():
    threading.Thread.start = refuse
    write_run(sys.argv[1] + "/at-exit")

parent = new_writer(sys.argv[1] + "/forked")
write_step(parent, 0)
if not (pid := os.fork()):
    parent.close()
    write_run(sys.argv[1] + "/forked", worker="worker_0-1")
    os._exit(0)
assert not os.waitpid(pid, 0)[1]
parent.close()
atexit.register(at_exit)
"""
    subprocess.run([sys.executable, "-c", code, s3.url], check=True, timeout=120)
    forked, late = open_run(f"{s3.url}/forked"), open_run(f"{s3.url}/at-exit")
    assert (forked.attempts(), forked.finished, forked.workers()) == ([1], True, ["worker_0", "worker_0-1"])
    assert (late.finished, late.steps()) == (True, [0, 1, 2])


def test_a_fork_waits_until_the_uploader_has_set_its_client_up(s3):
    code = """
import os, sys, threading, time
from botocore.session import Session
from otel_ml.store import fork_gate
from tests.store.samples import new_writer, write_step

inside, create_client = threading.Event(), Session.create_client

def slowly(*arguments):
    inside.set()
    time.sleep(0.3)
    inside.clear()
    return create_client(*arguments)

Session.create_client, fork_gate._PATIENCE = slowly, 60
writer = new_writer(sys.argv[1])
write_step(writer, 0)
inside.wait(5)
if not (pid := os.fork()):
    os._exit(inside.is_set())
assert not os.waitpid(pid, 0)[1]
writer.close()
"""
    subprocess.run([sys.executable, "-c", code, s3.url], check=True, timeout=120)


def test_the_summary_says_where_a_run_is_that_was_not_uploaded(s3, relay, spools, capsys):
    relay.state = "down"
    with otel_ml.init(s3.url, upload_timeout=0.2):
        list(otel_ml.steps(range(2)))
    said, (spool_folder,) = capsys.readouterr().err, spools.iterdir()
    assert "unsent" in said and str(spool_folder) in said and "saved" not in said
    assert len(open_run(spool_folder).step_table().steps) == 2
