"""Version 1 of the folder: what a later release may add to it, and where it may be taken."""

import json
import shutil
import struct
import subprocess
import zlib

import numpy as np
import pytest

from otel_ml import RunError, open_run
from otel_ml.collections import modes
from otel_ml.store import components, layout, table
from otel_ml.store.errors import UnsupportedVersion
from otel_ml.store.notes import Note
from otel_ml.store.stored_steps import StepCursor
from otel_ml.tensors import summarize
from tests.store.samples import EPOCH, block, new_writer, snapshot, write_run, write_step

OWN = "otel/workers/worker_0"


@pytest.fixture
def folder(tmp_path):
    """A run with a file of every kind."""
    writer = new_writer(tmp_path / "run")
    writer.write_hyperparameters({"lr": 0.1})
    for step in range(3):
        write_step(writer, step)
    writer.append_notes([Note("memory", "train", 1, EPOCH, {"resident": 5})])
    for signal in ("spans", "metrics"):
        writer.append_line(signal, '{"line": 1}')
    calls = components.ComponentStats("serve", "serve", "predict", 1, summarize(np.array([0.1, 0.2])))
    writer.write_file(components.file_of("worker_0", "ab"), components.encode([calls]))
    writer.write_file(layout.undecided_file("worker_0"), table.encode(block([2, 3])))
    writer.close(finished=False)
    return tmp_path / "run"


def everything(folder):
    run = open_run(folder)
    tables = [run.step_table(mode) for mode in run.modes()]
    tensors = [run.tensor(name) for name in run.summary_names()]
    found = [
        (run.run_id, run.finished, run.workers(), run.hyperparameters, run.collections(), run.steps()),
        [(each.mode, each.steps.tolist(), each.flags.tolist(), list(each.phases)) for each in tables],
        [(name, run.scalars(name)[1].tolist()) for name in run.scalar_names()],
        [(each.name, each.summary(step)) for each in tensors for step in each.summary_steps()],
        [*run.notes(), *run.otlp("spans"), *run.otlp("metrics"), *components.read(run)],
    ]
    assert all(found) and not run.damaged_files()
    return found


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def frame(kind, mode, description, data=b"", reserved=0):
    """Made from the description of the format, not by our encoder."""
    payload = struct.pack("<I", len(description)) + description + data
    header = struct.pack("<4sBBHII", b"\x89OML", kind, mode, reserved, len(payload), zlib.crc32(payload))
    return header + struct.pack("<I", zlib.crc32(header)) + payload


def frames_in(data):
    while data:
        _, kind, mode, _, length, _, _, split = struct.unpack_from("<4sBBHIIII", data)
        yield kind, mode, json.loads(data[24 : 24 + split]), data[24 + split : 20 + length]
        data = data[20 + length :]


@pytest.mark.parametrize("version", [2, "2.0"])
def test_a_newer_version_is_refused_by_name(folder, version):
    edit(folder / layout.MANIFEST, lambda manifest: manifest.update(version=version))
    with pytest.raises(UnsupportedVersion, match=rf"version {version!r}.*reads version 1: upgrade") as caught:
        open_run(folder)
    assert isinstance(caught.value, RunError) and isinstance(caught.value, ValueError)


def test_a_newer_version_is_never_joined_and_hides_no_other_attempt(tmp_path):
    write_run(tmp_path, num_workers=2)
    edit(tmp_path / layout.MANIFEST, lambda manifest: manifest.update(version=2))
    assert write_run(tmp_path, worker="worker_1", num_workers=2).location.endswith("attempts/2")
    assert open_run(tmp_path).workers() == ["worker_1"]


def test_unknown_files_are_passed_over(folder):
    before = everything(folder)
    for name in (
        "README.md",
        "otel/later.json",
        "otel/later/worker_0/steps-000000.bin",
        "otel/workers/.DS_Store",
        "otel/workers/.ipynb_checkpoints/notes-checkpoint.txt",
        f"{OWN}/later-000000.bin",
        f"{OWN}/steps-000001.jsonl",
        f"{OWN}/._steps-000000.bin",
        f"{OWN}/later/steps-000000.bin",
        "collections/000000000/._worker_0_collections.json",
        "index/000000000/._000000000000_worker_0.json",
        "attempts/later/otel/run.json",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\0 something else, and longer than the header of a frame\n")
    assert everything(folder) == before


def test_unknown_keys_are_passed_over(folder):
    def add_everywhere(value):
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            add_everywhere(item)
        if isinstance(value, dict) and value:
            value["later"] = {"a": [1]}

    before = everything(folder)
    for path in folder.rglob("*.json"):
        if path.name != "hyperparameters.json":  # Every key there is the user's.
            edit(path, add_everywhere)
    assert everything(folder) == before


def test_frames_may_grow_and_be_joined_by_other_kinds_and_modes(folder):
    before = everything(folder)
    for path in folder.rglob("*.bin"):
        grown = []
        for kind, mode, description, data in frames_in(path.read_bytes()):
            for note in description.get("notes", ()):
                note.append("later")
            text = json.dumps({**description, "later": 1}).encode()
            grown += [frame(99, mode, b"?"), frame(kind, 99, text, data)]
            grown.append(frame(kind, mode, text, data + b"later", reserved=7))
        path.write_bytes(b"".join(grown))
    assert everything(folder) == before


def test_unknown_flags_of_a_step_are_dropped(writer, tmp_path):
    steps = block([0, 1])
    steps.flags |= 64
    writer.append_steps(steps)
    assert open_run(tmp_path).step_table().flags.tolist() == [0, table.FAILED]


def test_a_folder_holds_no_path_of_its_own_and_may_be_moved(folder, tmp_path):
    before = everything(folder)
    assert not [name for name, data in snapshot(folder).items() if str(tmp_path).encode() in data]
    assert everything(shutil.move(folder, tmp_path / "elsewhere ü")) == before


def test_a_folder_comes_back_from_git_with_the_line_ends_of_windows(folder, tmp_path):
    git = ["git", "-c", "core.autocrlf=true", "-c", "core.safecrlf=false"]
    for words in (
        ["init", "-q"],
        ["add", "-f", "."],
        ["checkout-index", "-a", f"--prefix={tmp_path}/clone/"],
    ):
        subprocess.run([*git, *words], cwd=folder, check=True)
    assert (tmp_path / "clone" / OWN / "spans-000000.jsonl").read_bytes().endswith(b"\r\n")
    assert everything(tmp_path / "clone") == everything(folder)


def test_the_byte_order_of_an_array_leaves_no_trace(tmp_path):
    for name, dtype in (("little", "<f4"), ("big", ">f4")):
        writer = new_writer(tmp_path / name)
        writer.write_step(modes.TRAIN, 0, 0, EPOCH, tensors={"w": np.arange(6, dtype=dtype)})
    assert snapshot(tmp_path / "big/events") == snapshot(tmp_path / "little/events")


def test_a_cursor_gives_only_the_undecided_steps_that_it_has_not_read(folder):
    cursor = StepCursor(open_run(folder)._stored.streams.refresh(), "worker_0")
    assert [each.steps.tolist() for each in cursor.read()] == [[0], [1], [2]]
    (held,) = cursor.undecided()
    assert held.steps.tolist() == held.scalars["loss"][0].tolist() == [3]
