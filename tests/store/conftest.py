import pytest

from otel_ml.store.writer import RunWriter
from tests.s3_server import s3  # noqa: F401


@pytest.fixture
def writer(tmp_path):
    return RunWriter(tmp_path, run_id="run", launch="launch")
