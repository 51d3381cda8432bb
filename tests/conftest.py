import itertools
import os
import signal
import sys

# Set before otel_ml is imported, and inherited by every process that a test starts.
os.environ["_OTEL_ML_STRICT"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["no_proxy"] = "127.0.0.1"
os.environ["OMP_NUM_THREADS"] = "1"
# Many tests start a Python that imports a framework, which takes half a minute without its bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
for key in [key for key in os.environ if key.startswith(("OTEL_", "SMDEBUG_"))]:
    del os.environ[key]
# A shell's background job ignores Ctrl-C, and so would every program that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

import otel_ml  # noqa: E402
from otel_ml import _faults  # noqa: E402
from tests.application import application  # noqa: E402, F401
from tests.otlp_server import receiver  # noqa: E402, F401
from tests.recorded import recording  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_hidden_errors():
    _faults.forget_warnings()
    yield
    hidden, _faults.raised[:] = _faults.raised[:], []
    if hidden:
        raise hidden[0]


@pytest.fixture
def record(tmp_path):
    """`with record(**settings) as recorded:` runs its block under `init`, into a folder of its own."""
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    yield lambda **settings: recording(next(folders), **settings)
    otel_ml.shutdown()


@pytest.fixture
def warnings_said(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "otel_ml"]
