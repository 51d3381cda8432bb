"""Damage costs only the damaged records, limits hold, and nothing leads out of the run folder."""

import json
import os
import shutil
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from otel_ml import FileReader, open_run
from otel_ml.collections import modes
from otel_ml.store import errors, event_parser, frames, limits, table, tfrecord
from otel_ml.store.protobuf import bytes_field, int_field
from tests.smdebug_oracle import DATA
from tests.store.samples import block, weights, write_run

EVENTS = "events/000000000001/000000000001_worker_0.tfevents"
INDEX = "index/000000000/000000000001_worker_0.json"
STEPS = "otel/workers/worker_0/steps-000000.bin"
SUMMARIES = "otel/workers/worker_0/summaries-000000.bin"


@pytest.fixture
def root(tmp_path):
    write_run(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


def edit_index(root, change):
    index = json.loads((root / INDEX).read_text())
    change(index)
    (root / INDEX).write_text(json.dumps(index))


def names_in(path):
    return [record[0] for record in FileReader(path).read_tensors()]


def warned_once_about(caplog, path):
    return [str(path) in message for message in caplog.messages] == [True]


def test_any_changed_byte_of_a_record_is_noticed_and_costs_that_record(root):
    names, original = names_in(root / EVENTS), (root / EVENTS).read_bytes()
    entry = json.loads((root / INDEX).read_text())["tensor_payload"][2]
    for offset in range(entry["start_idx"], entry["start_idx"] + entry["length"]):
        flip(root / EVENTS, offset)
        found = {record[0]: record[2] for record in FileReader(root / EVENTS).read_tensors()}
        assert [name for name in found if name != "loss"] == [name for name in names if name != "loss"]
        # A change to the seal's own tag hides the checksum, and leaves the value whole.
        assert "loss" not in found or (found["loss"] == 0.5 and original[offset] in tfrecord.SEAL_TAG)
        (root / EVENTS).write_bytes(original)


def test_a_corrupt_value(root, caplog):
    flip(root / EVENTS, (root / EVENTS).read_bytes().index(weights(1).tobytes()))
    run = open_run(root)
    with pytest.raises(errors.TensorUnavailableForStep, match="damaged"):
        run.tensor("weight").value(1)
    assert list(run.tensor("weight").values()) == [0, 2]
    assert run.tensor("loss").value(1) == 0.5
    assert warned_once_about(caplog, root / EVENTS)


@pytest.mark.parametrize("ours", [True, False])
def test_a_cut_off_event_file(root, tmp_path, caplog, ours):
    root = root if ours else shutil.copytree(DATA / "runs/torch_unfinished", tmp_path / "theirs")
    *whole, last = names_in(root / EVENTS)
    os.truncate(root / EVENTS, (root / EVENTS).stat().st_size - 3)
    assert names_in(root / EVENTS) == whole
    assert list(open_run(root).tensor(last).values()) == [0, 2]
    assert warned_once_about(caplog, root / EVENTS)


def test_a_missing_event_file(root, caplog):
    (root / EVENTS).unlink()
    assert list(open_run(root).tensor("loss").values()) == [0, 2]
    assert warned_once_about(caplog, root / EVENTS)


@pytest.mark.parametrize(
    "text",
    [b"", b'{"meta": {"mode": "TR', b"[]", b"\xff\xfe", b"[" * 10**6, b'{"meta": {"mode": 1}}', b"9" * 10**5],
    ids=range(7),
)
def test_a_damaged_index_is_rebuilt_from_its_event_file(root, caplog, text):
    (root / INDEX).write_bytes(text)
    assert open_run(root).tensor("loss").values("train") == {0: 0, 1: 0.5, 2: 1}
    assert warned_once_about(caplog, root / INDEX)


@pytest.mark.parametrize(
    "name",
    [
        "otel/run.json",
        "collections/000000000/worker_0_collections.json",
        "otel/workers/worker_0/hyperparameters.json",
    ],
)
def test_a_damaged_description_costs_no_data(root, caplog, name):
    os.truncate(root / name, 5)
    run = open_run(root)
    assert (bool(run.collections()), bool(run.hyperparameters)) == ("coll" not in name, "hyper" not in name)
    assert run.steps() == run.step_table().steps.tolist() == [0, 1, 2]
    assert warned_once_about(caplog, root / name)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("lost", [1, 150])
def test_a_cut_off_table_costs_its_last_block(tmp_path, caplog, finished, lost):
    write_run(tmp_path, finished=finished)
    os.truncate(tmp_path / STEPS, (tmp_path / STEPS).stat().st_size - lost)
    assert open_run(tmp_path).step_table().steps.tolist() == [0, 1]
    assert warned_once_about(caplog, tmp_path / STEPS)


def test_a_half_written_block_is_read_once_it_is_whole(tmp_path):
    write_run(tmp_path, finished=False)
    run, encoded = open_run(tmp_path), table.encode(block([3]))
    with open(tmp_path / STEPS, "ab", buffering=0) as file:
        for part in (encoded[:10], encoded[10:40], encoded[40:]):
            assert run.step_table().steps.tolist() == [0, 1, 2]
            file.write(part)
    assert run.step_table().steps.tolist() == [0, 1, 2, 3]


def test_any_changed_byte_of_a_block_costs_that_block(root, caplog):
    size = (root / STEPS).stat().st_size // 3
    for offset in range(size, 2 * size):
        flip(root / STEPS, offset)
        assert open_run(root).step_table().steps.tolist() == [0, 2]
        flip(root / STEPS, offset)
    assert warned_once_about(caplog, root / STEPS)


def test_corrupt_summaries(root, caplog):
    flip(root / SUMMARIES, (root / SUMMARIES).stat().st_size // 2)
    assert open_run(root).tensor("gradient").summary_steps() == [0, 2]
    assert warned_once_about(caplog, root / SUMMARIES)


def test_damaged_lines_of_json(root, caplog):
    path = root / "otel/workers/worker_0/spans-000000.jsonl"
    path.write_bytes(b'{"a": 1}\n{"a\n{"a": 3}\n{"a": 4')
    assert list(open_run(root).otlp("spans")) == [{"a": 1}, {"a": 3}]
    assert warned_once_about(caplog, path)


@pytest.mark.parametrize("length", [2**31 - 100, 2**31, 2**63])
def test_a_huge_record_length_is_not_allocated(root, caplog, little_memory, length):
    data = (root / EVENTS).read_bytes()
    (root / EVENTS).write_bytes(tfrecord.header(length) + data[tfrecord.HEADER_SIZE :])
    assert len(names_in(root / EVENTS)) == 3
    assert warned_once_about(caplog, root / EVENTS)


@pytest.mark.parametrize(
    "entry", [{"length": 2**31 - 1}, {"length": 2**70}, {"start_idx": -1}, {"start_idx": 2**61}]
)
def test_a_huge_index_entry_is_not_allocated(root, caplog, little_memory, entry):
    edit_index(root, lambda index: index["tensor_payload"][0].update(entry))
    run = open_run(root)
    assert run.tensor("gradient").reduction_values(1)["mean", True] == 1
    assert len(caplog.messages) == 1


def test_a_huge_index_file_is_not_read(root, caplog, little_memory):
    os.truncate(root / INDEX, limits.MAX_JSON_BYTES + 1)
    assert open_run(root).steps() == [0, 1, 2]
    assert f"more than {limits.MAX_JSON_BYTES} bytes" in caplog.text


def shape(*sizes):
    return bytes_field(2, b"".join(bytes_field(2, int_field(1, size)) for size in sizes))


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (int_field(1, 1) + shape(2**40, 2**20) + bytes_field(4, bytes(4)), "does not fit"),
        (int_field(1, 1) + shape(0, 2**62, 2**62), "impossible size"),
        (int_field(1, 1) + shape(-1) + bytes_field(4, bytes(4)), "impossible size"),
        (int_field(1, 1) + shape(*[1] * 65) + bytes_field(4, bytes(4)), "at most 64"),
        (int_field(1, 99) + bytes_field(4, bytes(4)), "unknown dtype"),
        (bytes_field(8, b"") * 10**4 + bytes_field(8, b"x" * 10**5), "bytes of text"),
        (bytes_field(4, b"", more=2**40), "longer than its message"),
        (b"\x0b" * 10**5, "no known type"),
        (b"\x08" + b"\xff" * 10**5, "more than 64 bits"),
    ],
    ids=range(9),
)
def test_impossible_tensors_are_refused(little_memory, tensor, reason):
    with pytest.raises(errors.DamagedData, match=reason):
        event_parser.parse(tfrecord.frame(bytes_field(5, bytes_field(1, bytes_field(8, tensor)))))


def frame_header(length):
    header = struct.pack("<4sBBHII", b"\x89OML", frames.STEPS, 1, 0, length, 0)
    return header + struct.pack("<I", zlib.crc32(header))


@pytest.mark.parametrize(
    "bad",
    [
        frame_header(2**32 - 1),
        frames.encode(
            frames.STEPS, modes.TRAIN, b'{"phases":[],"scalars":[]}', b"\xff" * 4, bytes(40), b"\1" * 5
        ),
        frames.encode(frames.STEPS, modes.TRAIN, b'{"phases":[],"scalars":[]}', b"\xff" * 4, bytes(45)),
        frames.encode(frames.STEPS, modes.TRAIN, b"[" * 10**5),
    ],
    ids=range(4),
)
def test_impossible_blocks_are_refused(root, caplog, little_memory, bad):
    (root / STEPS).write_bytes(bad + (root / STEPS).read_bytes())
    assert open_run(root).step_table().steps.tolist() == [0, 1, 2]
    assert warned_once_about(caplog, root / STEPS)


def test_frames_within_frames_are_not_read_over_and_over(root, monkeypatch):
    (root / STEPS).write_bytes(frame_header(20_000) * 2000)
    checked, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: checked.append(len(data)) or crc32(data))
    assert not open_run(root).step_table().steps.size
    assert sum(checked) < 4 * 40_000


def test_brackets_in_strings_are_not_nesting():
    document = {"name": '\\"' + "[" * 100 + "\\", "next": "{" * 100, "deep": json.loads("[" * 63 + "]" * 63)}
    assert limits.load_json(json.dumps(document).encode()) == document
    with pytest.raises(errors.DamagedData, match="deeper than 64"):
        limits.load_json(json.dumps({"one more": document}).encode())


@pytest.mark.parametrize(
    "name",
    [
        "../secret",
        "{tmp}/secret",
        "events/../../secret",
        "..\\secret",
        "link",
        "linked/secret",
        "loop",
        "pipe",
        "events",
        "",
        "a\0",
        "x" * 300,
    ],
)
def test_an_index_cannot_lead_outside(root, tmp_path, caplog, name):
    shutil.copy(root / EVENTS, tmp_path / "secret")
    (root / "link").symlink_to(tmp_path / "secret")
    (root / "linked").symlink_to(tmp_path)
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    edit_index(root, lambda index: index["meta"].update(event_file_name=name.format(tmp=tmp_path)))
    assert list(open_run(root).tensor("loss").values()) == [0, 2]
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    "name", ["events", "index", "index/000000000", "otel", "otel/workers/worker_0", STEPS]
)
def test_a_linked_file_or_folder_cannot_lead_outside(root, tmp_path, name):
    outside = tmp_path / "run-but-longer"
    (root / name).rename(outside)
    (root / name).symlink_to(outside)
    run = open_run(root)
    if name.startswith("otel"):
        assert not run.step_table().steps.size
    else:
        assert not run.has_tensor("loss") or not run.tensor("loss").values()


def test_links_within_the_run_and_to_it_are_followed(root, tmp_path):
    (root / "events").rename(root / "moved")
    (root / "events").symlink_to("moved")
    (tmp_path / "latest").symlink_to(root)
    assert np.array_equal(open_run(tmp_path / "latest").tensor("weight").value(1), weights(1))
