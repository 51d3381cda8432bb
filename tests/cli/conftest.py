from typing import NamedTuple

import pytest

from otel_ml.cli import main
from tests.cli.runs import write_training_run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty working directory."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run(*arguments):
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def training_run(tmp_path_factory):
    return write_training_run(tmp_path_factory.mktemp("runs") / "first")
