import json
import subprocess
import sys

import pytest

from otel_ml import tensors


def accepted(cli):
    found = json.loads(cli("doctor", "--json").out)
    return {each["signal"]: each["accepted"] for each in found["destinations"]}


def test_each_endpoint_is_asked_about_each_signal(backends, cli, monkeypatch):
    for endpoint, protocol, traces, metrics in [
        (backends.http, "", True, True),
        (backends.grpc, "grpc", True, True),
        (backends.jaeger.http, "", True, False),
        (backends.jaeger.grpc, "grpc", True, False),
        (backends.prometheus.endpoint, "", False, True),
        (backends.http, "grpc", False, False),
    ]:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        assert accepted(cli) == {"traces": traces, "metrics": metrics}


def test_settings_come_with_their_sources(cli, tmp_path, monkeypatch):
    (tmp_path / "ml.toml").write_text("trace_interval = 7\nsave_interval = 9\n")
    monkeypatch.setenv("OTEL_ML_CONFIG", str(tmp_path / "ml.toml"))
    monkeypatch.setenv("OTEL_ML_SAVE_INTERVAL", "5")
    found = json.loads(cli("doctor", "--json").out)
    assert found["settings"]["save_interval"] == {"value": 5, "source": "OTEL_ML_SAVE_INTERVAL"}
    assert found["settings"]["trace_interval"]["value"] == 7
    assert "ml.toml" in found["settings"]["trace_interval"]["source"]
    assert found["settings"]["quiet"] == {"value": False, "source": "default"}
    assert found["kernel"].startswith(tensors.kernel_name())
    assert [each["signal"] for each in found["destinations"]] == ["files"]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_credentials_are_sent_and_never_shown(receiver, cli, monkeypatch, caplog, form):
    receiver.script = [(400, {}, b"no such key: hunter2")] * 2
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint.replace("//", "//me:hunter1@"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=hunter2,Bearer hunter3,hunter4==")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=vision,api_key=hunter5")
    monkeypatch.setenv("OTEL_VENDOR_TOKEN", "hunter6")
    _, out, err = cli("doctor", *form)
    assert "hunter" not in out + err + caplog.text and "team=vision" in out and "x-key=***" in out
    assert [headers["x-key"] for headers in receiver.headers] == ["hunter2"] * 2


@pytest.mark.parametrize(
    ("name", "value"), [("OTEL_ML_SAVE_INTERVAL", "often"), ("OTEL_METRICS_EXPORTER", "carrier-pigeon")]
)
def test_a_bad_setting_exits_2_and_the_rest_is_still_told(cli, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    status, out, err = cli("doctor")
    assert status == 2 and name in err and "kernel" in out


def test_it_imports_no_framework():
    code = "import sys; from otel_ml.cli import main; main(['doctor']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
