import contextlib

import pytest

from tests.faults.programs import Program


@pytest.fixture
def start(tmp_path):
    """Starts a script. Whatever still runs at the end of the test is killed."""
    with contextlib.ExitStack() as programs:
        yield lambda code, **options: programs.enter_context(Program(tmp_path, code, **options))
