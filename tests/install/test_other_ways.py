"""Installs that are not a plain `pip install` into a virtual environment, and the way out again."""

import shutil

from requirements.install import install
from tests.install import usage
from tests.recorded import Recorded


def test_editable_by_uv(new_environment, checkout):
    environment = new_environment("3.13")
    clone = shutil.copytree(checkout, environment.work.parent / "clone")
    install(environment.python, "--editable", clone)
    assert usage.record_by_variable(environment).startswith(str(clone))
    usage.record_by_launcher(environment)
    assert environment.json("doctor")["kernel"].endswith("(C)")


def test_for_one_user(new_environment, wheel):
    environment = new_environment("3.10", "--system-site-packages")
    home = environment.variables["PYTHONUSERBASE"] = str(environment.prefix / "home")
    environment.search_first(f"{home}/bin")
    environment.install("--user", "--ignore-installed", wheel)
    assert environment.json("doctor")["start_up"]["automatic"]
    assert usage.record_by_variable(environment).startswith(home)

    # Now its dependencies are in a folder that Python adds to its path only after it has started us.
    environment.pip("uninstall", "--yes", "otel-ml")
    environment.install(wheel)
    environment.write("settings.toml", 'out_dir = "from a file"')
    environment.run("python", "train.py", OTEL_ML_ENABLED="true", OTEL_ML_CONFIG="settings.toml")
    assert usage.steps_in(environment, "from a file") == usage.STEPS


def test_into_a_folder_of_its_own(new_environment, wheel):
    environment = new_environment("3.13")
    target = environment.prefix / "vendored"
    environment.install("--target", target, wheel)
    environment.variables["PYTHONPATH"] = str(target)
    environment.search_first(target / "bin")

    found = environment.json("doctor")["start_up"]
    assert not found["automatic"] and "otel-ml run" in found["note"]
    usage.record_by_launcher(environment)

    (target / "sitecustomize.py").write_text("print('theirs')\nMARK = 7")
    child = (
        "import subprocess, sitecustomize; print(sitecustomize.MARK); subprocess.run(['python', 'train.py'])"
    )
    result = environment.otel_ml("run", "--out", "nested", "--", "sh", "-c", f'python -c "{child}"')
    assert result.stdout.split()[:4] == ["theirs", "theirs", "7", "theirs"]
    assert Recorded(environment.work / "nested").counts == {"train": usage.STEPS}


def test_the_launcher_of_another_environment_says_so(new_environment, wheel, builder):
    environment = new_environment("3.13")
    environment.install(wheel)
    result = environment.otel_ml("run", "--", builder.python, "-c", "raise SystemExit(7)", status=7)
    assert f"otel-ml is not installed for {builder.python}" in result.stderr


def test_uninstalling_leaves_nothing(new_environment, wheel):
    environment = new_environment("3.10")
    environment.install(wheel)
    usage.record_by_variable(environment)
    environment.pip("uninstall", "--yes", "otel-ml")
    assert not list(environment.prefix.rglob("otel[-_]ml*"))
    assert environment.run("python", "-c", "pass", OTEL_ML_ENABLED="true").stderr == ""
