import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c as reference
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from otel_ml.store import _crc32c_numpy, protobuf, tfrecord
from tests.store.samples import snapshot, weights, write_run


@pytest.fixture(params=["crc32c", "crc32c_by_table", "numpy"])
def crc32c(request):
    if request.param == "numpy":
        return _crc32c_numpy.crc32c
    return getattr(pytest.importorskip("otel_ml.store._crc32c"), request.param)


def test_every_implementation_agrees_with_tensorboard_at_every_boundary(crc32c):
    data = np.random.default_rng(0).bytes(70_001)
    assert crc32c(b"123456789") == 0xE3069283
    for size in [*range(20), 255, 256, 257, 3071, 3072, 3073, 6151, 65_536, 70_000]:
        part = data[1 : size + 1]
        expected = reference(part)
        assert crc32c(part) == expected
        assert crc32c(np.frombuffer(data, np.uint8)[1 : size + 1]) == expected
        assert crc32c(part[size // 3 :], crc32c(part[: size // 3])) == expected


def test_an_input_large_enough_to_release_the_gil(crc32c):
    data = np.random.default_rng(0).bytes(1_100_000)
    assert crc32c(data) == _crc32c_numpy.crc32c(data[600_000:], _crc32c_numpy.crc32c(data[:600_000]))


@given(st.lists(st.binary(max_size=40) | st.binary(min_size=250, max_size=260), max_size=5))
def test_numpy_checksums_many_chunks_at_once(chunks):
    assert _crc32c_numpy.crc32c_each(chunks) == [reference(chunk) for chunk in chunks]


def test_records_carry_true_checksums_that_equal_smdebugs_footer(tmp_path):
    write_run(tmp_path)
    path = next(tmp_path.glob("events/000000000002/*"))
    data = path.read_bytes()
    events = []
    for payload in RawEventFileLoader(str(path)).Load():
        length = struct.pack("<Q", len(payload))
        assert struct.pack("<I", masked_crc32c(payload)) == b"\xb3\xc0\x2d\x06"
        assert length + struct.pack("<I", masked_crc32c(length)) + payload + b"\xb3\xc0\x2d\x06" in data
        events.append(Event.FromString(payload))
    assert [event.step for event in events] == [2] * 4
    assert events[-1].summary.value[0].tensor.tensor_content == weights(2).tobytes()


def test_a_plain_record_loads_in_tensorboard(tmp_path):
    value = protobuf.bytes_field(1, b"loss") + protobuf.float_field(2, 0.5)
    event = protobuf.double_field(1, 12.5) + protobuf.int_field(2, -300)
    (tmp_path / "events").write_bytes(
        tfrecord.frame(event + protobuf.bytes_field(5, protobuf.bytes_field(1, value)))
    )
    (loaded,) = map(Event.FromString, RawEventFileLoader(str(tmp_path / "events")).Load())
    assert (loaded.wall_time, loaded.step, loaded.summary.value[0].simple_value) == (12.5, -300, 0.5)


def test_without_the_c_module_the_files_are_the_same_and_no_reader_is_loaded(tmp_path):
    code = """
import sys
sys.modules["otel_ml.store._crc32c"] = None
from tests.store.samples import write_run
write_run(sys.argv[1])
assert "otel_ml.store._crc32c_numpy" in sys.modules
assert not {"otel_ml.store.run", "botocore", "pandas", "google.protobuf"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "numpy"], check=True)
    write_run(tmp_path / "c")
    assert snapshot(tmp_path / "numpy/events") == snapshot(tmp_path / "c/events") != {}
