"""What the Makefile installs: Python environments, and the outside programs that the tests run against.

It uses only the standard library, since it runs before anything is installed.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-ml"  # As in tests/tools.py.
OWN_VERSION = "{}.{}".format(*sys.version_info)
SEAWEEDFS = "4.18"
JAEGER_UI = "1.31"
JAEGER = "github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0"
PROMETHEUS = "github.com/prometheus/prometheus/cmd/prometheus@v0.316.0"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
SMDEBUG_PYTHONS = ("3.11", "3.10", "3.12")  # Those for which its NumPy has wheels.


class Failure(Exception):
    pass


def answer(*command):
    """What a command prints, or None if it is missing or fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def run(*command, **options):
    if subprocess.run(command, **options).returncode:
        raise Failure(f"`{' '.join(map(str, command))}` failed")


def find_python(versions):
    """The running Python if it is one of these, or else the first of them on the PATH or in pyenv."""
    if OWN_VERSION in versions:
        return sys.executable
    for name in (f"python{version}" for version in versions):
        for path in (name, *(answer("pyenv", "whence", "--path", name) or "").splitlines()):
            if found := answer(path, "-c", "import sys; print(sys.executable)"):
                return found
    return None


def make_environment(folder, python):
    """Returns the environment's Python. One that works is kept as it is."""
    own = folder / "bin" / "python"
    if answer(own, "-m", "pip", "--version") is None:
        run(python, "-m", "venv", "--clear", folder)
    return own


def install_with_uv(python, arguments):
    """uv installs torch several times faster than pip, but does not read which index pip was told to use."""
    if "index" in (answer(python, "-m", "pip", "config", "list") or ""):
        return False
    try:
        if answer(python, "-m", "uv", "--version") is None:
            run(python, "-m", "pip", "install", "--quiet", "--only-binary", "uv", "uv")
        uv = (python, "-m", "uv", "pip", "install", "--quiet", "--python", python)
        run(*uv, "--reinstall-package", "otel-ml", *arguments)
    except Failure:
        print("uv did not work here, so pip takes over.", file=sys.stderr)
        return False
    return True


def install(python, *arguments):
    if not install_with_uv(python, arguments):
        run(python, "-m", "pip", "install", *arguments)


def environment(folder, requirements, prefer):
    """An environment with otel-ml, editable and freshly compiled."""
    if sys.version_info < (3, 10):  # noqa: UP036
        raise Failure(f"otel-ml needs Python 3.10 or newer, not {OWN_VERSION}: try `make PYTHON=python3.12`")
    python = make_environment(folder, (prefer and find_python([prefer])) or sys.executable)
    print(f"Installing otel-ml and {requirements} in {folder}, on {answer(python, '--version')}", flush=True)
    install(python, "-e", HERE.parent, "-r", requirements, "-c", HERE / "constraints.txt")


def smdebug(folder):
    requirements = HERE / "smdebug.txt"
    pins = {line for line in requirements.read_text().splitlines() if line and not line.startswith("#")}
    listing = "import importlib.metadata as m; [print(f'{d.name}=={d.version}') for d in m.distributions()]"
    if pins <= set((answer(folder / "bin" / "python", "-I", "-c", listing) or "").lower().split()):
        return
    python = find_python(SMDEBUG_PYTHONS)
    if python is None:
        raise Failure(f"it needs one of Python {', '.join(sorted(SMDEBUG_PYTHONS))}")
    print(f"Installing smdebug in {folder}; one of its dependencies needs a C compiler", flush=True)
    run(make_environment(folder, python), "-m", "pip", "install", "--quiet", "-r", requirements)


def install_with_conda(folder, package, version, program):
    if (folder / "bin" / program).exists() and any(folder.glob(f"conda-meta/{package}-{version}*.json")):
        return
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if conda is None:
        raise Failure("it needs micromamba, mamba or conda on the PATH")
    print(f"Installing {package} in {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    run(conda, "create", "--yes", "--quiet", "--prefix", folder, *channel, f"{package}={version}")


def obtain_python(version):
    """One of this machine's if it can make environments, or else conda-forge's."""
    found = find_python([version])
    if found is not None and answer(found, "-c", "import ensurepip") is not None:
        return found
    folder = CACHE / f"python-{version}"
    try:
        install_with_conda(folder, "python", version, "python")
    except Failure as failure:
        raise Failure(f"Python {version} is not installed: {failure}") from None
    return str(folder / "bin" / "python")


def seaweedfs(folder):
    install_with_conda(folder, "seaweedfs", SEAWEEDFS, "weed")


def jaeger_ui(folder):
    """Jaeger's Go module has no web pages. This older query service has, and reads the new store."""
    install_with_conda(folder, "jaeger-query", JAEGER_UI, "jaeger-query")


def build_with_go(folder, package, *flags):
    path = package.partition("@")[0]
    program, built = folder / "bin" / path.rpartition("/")[2], folder / "built-from"
    if program.exists() and built.exists() and built.read_text() == package:
        return
    if shutil.which("go") is None:
        raise Failure("it needs Go on the PATH")
    print(f"Building {package} in {folder}; this takes some minutes, once", flush=True)
    with tempfile.TemporaryDirectory() as module:
        run("go", "mod", "init", "tools", cwd=module, capture_output=True)
        run("go", "get", "-tool", package, cwd=module)
        lean = ("-gcflags=all=-dwarf=false", "-ldflags=-s -w")  # No debugging information: a faster build.
        run("go", "build", *lean, *flags, "-o", program, path, cwd=module)
    built.write_text(package)


def jaeger(folder):
    build_with_go(folder, JAEGER)


def prometheus(folder):
    build_with_go(folder, PROMETHEUS, "-tags=remove_all_sd")


def find_browser():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


def chromium(folder):
    """A script that starts the machine's own browser. conda-forge has none, so a missing one is Debian's."""
    if find_browser() is None:
        if shutil.which("apt-get") is None or os.geteuid() != 0:
            raise Failure(f"it needs one of {', '.join(BROWSERS)} on the PATH, or apt-get as root")
        print("Installing chromium with apt-get", flush=True)
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "update", "-qq", env=quiet)
        run("apt-get", "install", "-qq", "--no-install-recommends", "chromium", "fonts-liberation", env=quiet)
    script = folder / "bin" / "chromium"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.unlink(missing_ok=True)  # Were it a link, writing to it would overwrite the browser.
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(find_browser())} "$@"\n')
    script.chmod(0o755)


TOOLS = {each.__name__: each for each in (smdebug, seaweedfs, jaeger, prometheus, jaeger_ui, chromium)}


def tools(names):
    """Each is tried, whatever became of the others."""
    if unknown := set(names) - set(TOOLS):
        raise Failure(f"{min(unknown)} is not one of {', '.join(TOOLS)}")
    failures = []
    for tool in map(TOOLS.get, names or TOOLS):
        folder = CACHE / tool.__name__
        new = not folder.exists()
        try:
            tool(folder)
        except Failure as failure:
            failures.append(f"{tool.__name__} is not installed: {failure}")
            if new:
                shutil.rmtree(folder, ignore_errors=True)  # The tests would take half of it for the whole.
    if failures:
        raise Failure("\n".join(failures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("tools", help="the programs that the tests run against")
    command.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(TOOLS)}; all by default")
    command.set_defaults(action=tools)
    command = commands.add_parser("environment", help=environment.__doc__)
    command.add_argument("folder", type=Path)
    command.add_argument("requirements", type=Path)
    command.add_argument("--prefer", metavar="VERSION", help="use this Python where it is found")
    command.set_defaults(action=environment)
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("action")(**arguments)
    except Failure as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
