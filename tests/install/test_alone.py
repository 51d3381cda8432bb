"""In an environment with no framework."""

import pytest

from tests.install import usage
from tests.install.environments import NO_COMPILER


# Any two of a source, a Python and a compiler or none come together once.
@pytest.mark.parametrize(
    ("source", "version", "compiled"),
    [
        ("wheel", "3.13", True),
        ("pure_wheel", "3.10", False),
        ("sdist", "3.10", True),
        ("sdist", "3.13", False),
        ("git_url", "3.13", True),
        ("git_url", "3.10", False),
    ],
)
def test_everything_works(request, new_environment, receiver, source, version, compiled):
    environment = new_environment(version)
    environment.install(request.getfixturevalue(source), **({} if compiled else NO_COMPILER))
    environment.pip("check")

    found = environment.json("doctor")
    assert found["versions"]["Python"].startswith(f"{version}.") and found["frameworks"] == {}
    assert found["start_up"]["automatic"] and found["kernel"].endswith("(C)") == compiled
    assert "otel-ml[gpu]" in found["gpus"]

    assert usage.record_by_variable(environment).startswith(str(environment.prefix))
    usage.record_by_launcher(environment)
    usage.use_every_command(environment, receiver)
    usage.record_by_opentelemetrys_launcher(environment, receiver)


def test_the_extras_bring_what_the_messages_promise(new_environment, wheel):
    environment = new_environment("3.10")
    environment.install(f"{wheel}[report,pandas,s3,gpu]")
    usage.record_by_launcher(environment)
    assert "plotly" not in environment.otel_ml("report", "script", "--out", "report.html").stderr
    assert "Plotly" in (environment.work / "report.html").read_text(encoding="utf-8")
    frame = "import otel_ml; print(len(otel_ml.open_run('script').steps_frame()))"
    assert int(environment.run("python", "-c", frame).stdout) == usage.STEPS
    found = environment.json("doctor", OTEL_ML_OUT_DIR="s3://bucket/run")
    assert "pip install" not in found["gpus"] + found["destinations"][0]["note"]
