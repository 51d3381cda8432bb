"""`otel-ml run`: start a program with recording switched on."""

from __future__ import annotations

import argparse
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from typing import Any

from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_command
from otel_ml.cli.installation import STARTUP_PATH, StartUp, start_up
from otel_ml.settings import SettingError, resolve

_VARIABLES = {
    "--out": "OTEL_ML_OUT_DIR",
    "--collections": "OTEL_ML_COLLECTIONS",
    "--save-interval": "OTEL_ML_SAVE_INTERVAL",
}
_PYTHON = re.compile(r"python[0-9.]*t?(\.exe)?", re.IGNORECASE)


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "run",
        _run,
        summary="run a script and record it",
        usage="otel-ml run [options] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        description="Run an unchanged program and record it, along with the Python processes that it starts.",
        examples={
            "otel-ml run train.py --epochs 3": "Record a script. What follows its name is its own.",
            "otel-ml run --out runs/first -m my.train": "Record a module, into a folder of your choice.",
            "otel-ml run --collections weights --save-interval 50 train.py": "Also keep the raw weights.",
            "otel-ml run -- torchrun --nproc-per-node 2 train.py": "Record every rank of another launcher.",
        },
        status="The program's, or 2 for bad input.",
    )

    def add_setting(*flags: str, metavar: str, help: str) -> None:
        parser.add_argument(*flags, dest=_VARIABLES[flags[-1]], metavar=metavar, help=help)

    add_setting(
        "-o", "--out", metavar="DIR", help="the run folder, or s3://bucket/prefix (default: otel-ml-runs/ID)"
    )
    add_setting("--collections", metavar="A,B", help="collections to save raw, such as weights,gradients")
    add_setting("--save-interval", metavar="N", help="record tensors every N steps, whatever it costs")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _run(arguments: argparse.Namespace) -> int:
    environment = _environment(arguments)
    command = _command(arguments.program, arguments.module)
    executable = shutil.which(command[0]) or command[0]
    python = executable if _PYTHON.fullmatch(os.path.basename(executable)) else sys.executable
    if (found := start_up(python)) is StartUp.ABSENT:
        terminal.warn(f"nothing will be recorded, because otel-ml is not installed for {python}")
    elif found is StartUp.MANUAL:
        paths = STARTUP_PATH, environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return _hand_over(executable, command, environment)


def _hand_over(executable: str, command: list[str], environment: dict[str, str]) -> int:
    """The program takes over this process, so that signals and the exit status need no go-between."""
    if hasattr(os, "fork"):
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(executable, command, environment)
    # Windows has no true `exec`. Ctrl-C reaches the program too, which needs time to save its record.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    return subprocess.call([executable, *command[1:]], env=environment)


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    from otel_ml.store.launch import PROGRAM, is_one_of_several

    environment = {**os.environ, "OTEL_ML_ENABLED": "true", PROGRAM: str(os.getpid())}
    if not is_one_of_several():  # Under `srun` or `mpirun`, each rank would make up a launch of its own.
        environment["_OTEL_ML_LAUNCH"] = os.urandom(8).hex()
    for flag, variable in _VARIABLES.items():
        if (value := getattr(arguments, variable)) is not None:
            try:
                resolve({}, {variable: value})
            except SettingError as error:
                raise SettingError(str(error).replace(variable, flag, 1)) from None
            environment[variable] = value
    settings = resolve({}, environment)
    if (settings.rules or settings.stop_on) and not settings.custom_rules:  # Those are the program's to load.
        from otel_ml.diagnosis.rulebook import rulebook

        rulebook(settings)
    if (out_dir := settings.out_dir) is not None:
        environment["OTEL_ML_OUT_DIR"] = out_dir  # Absolute, for children that start elsewhere.
    return environment


def _command(program: list[str], is_module: bool) -> list[str]:
    is_command = program[:1] == ["--"]
    program = program[is_command:]
    if not program:
        raise SettingError("run needs a script, -m MODULE or -- COMMAND")
    if is_module:
        return [sys.executable, "-m", *program]
    name = program[0]
    is_python = name.endswith(".py")
    if os.path.exists(name) and (is_python or not (is_command or _is_other_program(name))):
        return [sys.executable, *program]
    if is_python or shutil.which(name) is None:
        raise FileNotFoundError(errno.ENOENT, "no such script or command", name)
    return program


def _is_other_program(path: str) -> bool:
    """Such as `./train.sh` or `.venv/bin/python`, given with no `--` before it."""
    if shutil.which(path) is None or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(256)
    return b"python" not in first_line if first_line.startswith(b"#!") else b"\0" in first_line
