import os

# Set before otel_ml is imported, and inherited by every process that a test starts.
os.environ["_OTEL_ML_STRICT"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for key in [key for key in os.environ if key.startswith(("OTEL_", "SMDEBUG_"))]:
    del os.environ[key]

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from otel_ml import _faults  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_hidden_errors():
    _faults.forget_warnings()
    yield
    hidden, _faults.raised[:] = _faults.raised[:], []
    if hidden:
        raise hidden[0]
