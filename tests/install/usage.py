"""What a new user does once otel-ml is installed. Each function checks the outcome."""

import csv
import json

import numpy as np

import otel_ml
from tests.recorded import Recorded

STEPS = 6
BY_HAND = f"""
import sys
import numpy as np
import otel_ml

for number in otel_ml.steps(range({STEPS})):
    with otel_ml.phase("forward"):
        otel_ml.save_scalar("loss", 1 / (number + 1))
    otel_ml.save_tensor("ramp", np.arange(-2, 6, dtype="float32") * number, "weights")
print(sys.argv[1:], otel_ml.__file__)
"""


def steps_in(environment, folder):
    shown = environment.json("show", folder)
    assert shown["finished"]
    return shown["modes"]["train"]["steps"]


def record_by_variable(environment):
    """Returns the file that otel_ml was imported from."""
    environment.write("train.py", BY_HAND)
    environment.run("python", "train.py")
    assert not (environment.work / "otel-ml-runs").exists()
    result = environment.run("python", "train.py", OTEL_ML_ENABLED="true")
    (folder,) = (environment.work / "otel-ml-runs").iterdir()
    assert steps_in(environment, folder) == STEPS and "otel-ml show" in result.stderr
    return result.stdout.strip().removeprefix("[] ")


def record_by_launcher(environment):
    environment.write("train.py", BY_HAND)
    launches = {
        "script": ("otel-ml", "run", "--out", "script", "--collections", "weights", "--save-interval", "2"),
        "module": ("python", "-m", "otel_ml", "run", "--out", "module", "-m"),
        "command": ("otel-ml", "run", "--out", "command", "--", "python"),
    }
    for folder, launch in launches.items():
        result = environment.run(*launch, "train" if folder == "module" else "train.py", "--epochs", "é 3")
        assert result.stdout.startswith("['--epochs', 'é 3']")
        assert Recorded(environment.work / folder).values("loss") == [1 / (n + 1) for n in range(STEPS)]

    recorded = Recorded(environment.work / "script")
    assert recorded.traced() == list(range(STEPS))
    ramp = np.arange(-2, 6, dtype="float32") * 4
    assert recorded.run.tensor("ramp").value(4, mode="train").tolist() == ramp.tolist()
    summary, expected = recorded.summary("ramp", 4), otel_ml.summarize(ramp)
    assert (summary.mean, summary.positive, summary.negative) == (6, expected.positive, expected.negative)


def record_by_opentelemetrys_launcher(environment, receiver):
    environment.write("train.py", BY_HAND)
    environment.install("opentelemetry-distro>=0.60b0")
    otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    receiver.traces.clear()
    environment.run("opentelemetry-instrument", "python", "train.py", **otlp, OTEL_LOGS_EXPORTER="none")
    assert _steps_received(receiver) == STEPS


def use_every_command(environment, receiver):
    """On the runs of `record_by_launcher`, with no extra installed."""
    work, run = environment.work, environment.otel_ml
    assert "forward" in run("show", "script").stdout
    assert environment.json("check", "script")["findings"] == []
    assert "The losses agree" in run("compare", "script", "script").stdout

    assert "pip install plotly" in run("report", "script", "--out", "report.html", status=2).stderr

    for form in ("csv", "tensorboard", "perfetto"):
        run("export", "script", "--to", form, "--out", form)
    with open(work / "csv" / "steps.csv", newline="") as file:
        assert len(list(csv.DictReader(file))) == STEPS
    assert list((work / "tensorboard").rglob("*tfevents*"))
    assert json.loads((work / "perfetto").read_bytes())["traceEvents"]

    run("replay", "script", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint)
    assert _steps_received(receiver) == STEPS
    asked = environment.json("doctor", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint)
    assert [each["accepted"] for each in asked["destinations"]] == [True, True]

    assert "otel-ml[s3]" in run("show", "s3://bucket/run", status=2).stderr
    frame = "import otel_ml; otel_ml.open_run('script').steps_frame()"
    assert "otel-ml[pandas]" in environment.run("python", "-c", frame, status=1).stderr


def _steps_received(receiver):
    return sum(span["name"] == "train step" for span in receiver.spans)
