import itertools

import pytest

from tests.backends import servers
from tests.cli.conftest import cli  # noqa: F401
from tests.recorded import python

_runs = itertools.count()


@pytest.fixture(scope="session")
def backends():
    with servers.stack() as stack:
        yield stack


@pytest.fixture(scope="session")
def plain_prometheus(tmp_path_factory):
    with servers.prometheus(tmp_path_factory.mktemp("prometheus")) as server:
        yield server


@pytest.fixture
def run_id():
    """Also the service's name."""
    return f"run-{next(_runs)}"


@pytest.fixture
def train(tmp_path, run_id):
    """Runs a script, recorded. A variable that starts with `_` gets OTEL_EXPORTER_OTLP in front."""

    def train(script, endpoint, **variables):
        named = {("OTEL_EXPORTER_OTLP" if key[0] == "_" else "") + key: v for key, v in variables.items()}
        ours = {"OTEL_ML_ENABLED": "true", "OTEL_ML_RUN_ID": run_id, "OTEL_SERVICE_NAME": run_id}
        return python(script, tmp_path, **{**ours, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, **named})

    return train
