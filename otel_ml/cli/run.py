"""`otel-ml run`: start a program with recording switched on."""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import subprocess
import sys
from typing import Any, NoReturn

from otel_ml.settings import SettingError, resolve

_FLAGS = {
    "--out": (
        "OTEL_ML_OUT_DIR",
        "DIR",
        "the run folder, or s3://bucket/prefix (default: otel-ml-runs/RUN_ID)",
    ),
    "--collections": ("OTEL_ML_COLLECTIONS", "A,B", "collections to save raw, such as weights,gradients"),
    "--save-interval": ("OTEL_ML_SAVE_INTERVAL", "N", "record tensors every N steps, whatever it costs"),
}

_EXAMPLES = """\
examples:
  otel-ml run train.py --epochs 3
  otel-ml run --out runs/first --collections weights --save-interval 50 -m my.train
  otel-ml run -- torchrun --nproc-per-node 2 train.py
"""


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script and record it",
        usage="otel-ml run [options] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        description="Run an unchanged program and record it. The exit status is the program's.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for flag, (variable, metavar, text) in _FLAGS.items():
        parser.add_argument(flag, dest=variable, metavar=metavar, help=text)
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> NoReturn:
    environment = _environment(arguments)
    command = _command(arguments.program, arguments.module)
    if sys.platform == "win32":
        sys.exit(subprocess.call(command, env=environment))
    # The program takes over this process, so that signals and the exit status need no go-between.
    os.execvpe(command[0], command, environment)


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    from otel_ml.store.launch import is_one_of_several

    environment = {**os.environ, "OTEL_ML_ENABLED": "true"}
    if not is_one_of_several():  # Under `srun` or `mpirun`, each rank would make up a launch of its own.
        environment["_OTEL_ML_LAUNCH"] = os.urandom(8).hex()
    for flag, (variable, _, _) in _FLAGS.items():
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
    is_python = program[0].endswith(".py")
    if os.path.exists(program[0]) and (is_python or not is_command):
        return [sys.executable, *program]
    if is_python or shutil.which(program[0]) is None:
        raise FileNotFoundError(errno.ENOENT, "no such script or command", program[0])
    return program
