"""What there is to install from. It is all made from the working tree, whether committed or not."""

import shutil
import subprocess

import pytest

from requirements.install import OWN_VERSION
from tests.install.environments import AWKWARD, NO_COMPILER, Environment
from tests.recorded import ROOT

NOT_COPIED = (".git", ".venv*", ".*_cache", ".hypothesis", "__pycache__", "*.so")
LITTER = ("runs/first/otel/run.json", "venv/pyvenv.cfg", "notes.txt", "otel_ml/tensors/_stale.abi3.so")


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A clone that has been worked in."""
    folder = tmp_path_factory.mktemp("checkout") / AWKWARD
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*NOT_COPIED))
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "--message", "All")):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    for name in LITTER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="session")
def git_url(checkout):
    return f"git+{checkout.as_uri()}"


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("builder"), OWN_VERSION)
    environment.install("build")
    return environment


@pytest.fixture(scope="session")
def built(builder, checkout):
    """An sdist, and a wheel made from that."""
    builder.run("python", "-m", "build", "--outdir", "dist", checkout)
    return builder.work / "dist"


@pytest.fixture(scope="session")
def sdist(built):
    return next(built.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(built):
    return next(built.glob("*.whl"))


@pytest.fixture(scope="session")
def pure_wheel(builder, checkout):
    builder.run("python", "-m", "build", "--wheel", "--outdir", "pure", checkout, **NO_COMPILER)
    return next(builder.work.glob("pure/*.whl"))


@pytest.fixture
def new_environment(tmp_path):
    """Each is deleted as its test ends, since one with a framework takes gigabytes."""
    yield lambda version, *options: Environment(tmp_path, version, *options)
    shutil.rmtree(tmp_path / AWKWARD / "env", ignore_errors=True)
