"""What a user installs: wheels built from the sdist, with and without a compiler. Nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

import otel_ml
from tests.recorded import ROOT, Recorded, python

EXTENSIONS = {
    f"otel_ml/{name}.abi3.so"
    for name in ("store/_counts", "store/_crc32c", "tensors/_kernel", "recording/_sigterm")
}

SCRIPT = """
    import json, sys
    import numpy as np
    import otel_ml, otel_ml_exporters
    from otel_ml.store import checksum
    from otel_ml.tensors import _host

    with otel_ml.init("run", collections="weights", save_interval=2):
        for number in otel_ml.steps(range(5)):
            with otel_ml.phase("forward"):
                otel_ml.save_scalar("loss", 1 / (number + 1))
            otel_ml.save_tensor("ramp", np.arange(-2, 6, dtype="float32") * number, "weights")

    files = [m.__file__ for name, m in sys.modules.items() if name.startswith("otel_ml")]
    print(json.dumps({"files": files, "kernel": _host.kernel, "checksum": checksum.crc32c.__module__}))
"""


def build(target, source, folder, **variables):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", folder]
    result = subprocess.run(command, cwd=source, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (artifact,) = folder.iterdir()
    return artifact


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The sdist, unpacked."""
    folder = tmp_path_factory.mktemp("source")
    with tarfile.open(build("sdist", ROOT, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    (top,) = folder.iterdir()
    return top


@pytest.fixture(scope="module", params=["compiled", "pure"])
def kind(request):
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    if request.param == "compiled" and not shutil.which(compiler):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no C compiler")
    return request.param


@pytest.fixture(scope="module")
def wheel(kind, source, tmp_path_factory):
    return build(
        "wheel", source, tmp_path_factory.mktemp(kind), **({"CC": "false"} if kind == "pure" else {})
    )


def files_in(folder, *patterns):
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def test_the_sdist_has_sources_and_nothing_built(source):
    assert files_in(source, "otel_ml/**/*.[ch]") == files_in(ROOT, "otel_ml/**/*.[ch]")
    assert {"LICENSE", "README.md", "otel_ml_startup.pth"} <= files_in(source, "*")
    assert not files_in(source, "**/*.so", "**/*.pyc", ".venv*", "otel-ml-runs")


def test_a_wheel_has_both_packages_and_nothing_else(kind, wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {
        "otel_ml_startup.pth",
        "otel_ml/py.typed",
        "otel_ml_exporters/py.typed",
        *files_in(source, "otel_ml/**/*.py", "otel_ml/**/*.pyi", "otel_ml/cli/reporting/assets/*"),
        *files_in(source / "exporters", "otel_ml_exporters/**/*.py"),
        *(EXTENSIONS if kind == "compiled" else ()),
    }
    assert ("-cp310-abi3-" if kind == "compiled" else "-py3-none-any.") in wheel.name


def test_a_wheel_records_a_run(kind, wheel, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    used = json.loads(python(SCRIPT, tmp_path, PYTHONPATH=site).stdout)
    assert all(file.startswith(str(site)) for file in used["files"])
    assert (used["kernel"] == "numpy") == used["checksum"].endswith("_numpy") == (kind == "pure")

    recorded = Recorded(tmp_path / "run")
    assert recorded.values("loss") == [1 / number for number in range(1, 6)]
    assert recorded.traced() == list(range(5))
    ramp = recorded.run.tensor("ramp")
    assert ramp.steps(mode="train") == [0, 2, 4]
    assert ramp.value(4, mode="train").tolist() == list(range(-8, 24, 4))
    summary, expected = recorded.summary("ramp", 4), otel_ml.summarize(ramp.value(4, mode="train"))
    assert (summary.mean, summary.positive, summary.negative) == (6, expected.positive, expected.negative)


def test_every_public_name_resolves():
    assert {"init", "step", "summarize", "Collection", "open_run"} <= set(otel_ml.__all__)
    assert not [name for name in otel_ml.__all__ if not hasattr(otel_ml, name)]
