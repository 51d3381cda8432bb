"""Ask real smdebug, which lives in an environment of its own."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

from tests.tools import program

DATA = Path(__file__).parent / "data" / "smdebug"

_QUIET_AND_QUICK = {
    "SMDEBUG_LOG_LEVEL": "off",
    "SMDEBUG_TRAINING_END_DELAY_REFRESH": "0",
    "SMDEBUG_MISSING_EVENT_FILE_RETRY_LIMIT": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def read_with_smdebug(path):
    """What smdebug's reader sees in a run folder, in the form of data/smdebug/expected/*.json."""
    return json.loads(_run([DATA / "oracle.py", path], cwd=None))


def run_in_smdebug(code, *arguments, cwd=None):
    """Run Python code beside smdebug, and return what it printed. `arguments` are in `sys.argv[1:]`.

    smdebug garbles worker names if a run's path has `__` in it. Give the folder as `cwd`, and open ".".
    """
    return _run(["-c", textwrap.dedent(code), *arguments], cwd)


def _run(arguments, cwd):
    command = [program("smdebug", "python"), "-I", *map(str, arguments)]
    environment = os.environ | _QUIET_AND_QUICK
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout
