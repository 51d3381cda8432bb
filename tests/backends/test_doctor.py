import inspect
import json
import socket
import subprocess
import sys

import pytest

import otel_ml
from otel_ml import tensors
from tests.recorded import python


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
    monkeypatch.setenv("OTEL_VENDOR_LICENSE_KEY", "hunter7")
    monkeypatch.setenv("OTEL_VENDOR_PROXY", "http://me:hunter8@127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADER", "x-team=hunter9")
    _, out, err = cli("doctor", *form)
    assert "hunter" not in out + err + caplog.text and "team=vision" in out and "x-key=***" in out
    assert [headers["x-key"] for headers in receiver.headers] == ["hunter2"] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_ML_SAVE_INTERVAL", "often"),
        ("OTEL_METRICS_EXPORTER", "carrier-pigeon"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s"),
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "many"),
    ],
)
def test_a_bad_setting_exits_2_and_the_rest_is_still_told(cli, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    status, out, err = cli("doctor")
    assert status == 2 and name in err and "kernel" in out


def test_it_imports_no_framework():
    code = "import sys; from otel_ml.cli import main; main(['doctor']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize("key", ["-----BEGIN PRIVATE KEY-----\nhunter2", "LS0tLS1CRUdJTiBQhunter2"])
def test_a_key_given_in_place_of_its_path_is_not_shown(receiver, cli, monkeypatch, key):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint.replace("http", "https"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CLIENT_KEY", key)
    status, out, err = cli("doctor")
    assert status == 2 and "not its contents" in err and "hunter" not in out + err


def test_a_limit_that_the_sdk_cannot_be_imported_with(tmp_path):
    code = "from otel_ml.cli import main; raise SystemExit(main(['doctor']))"
    result = python(code, tmp_path, check=False, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="many")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1) and "kernel" in result.stdout


def test_a_port_for_scrapes_that_is_taken(cli, monkeypatch):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "prometheus")
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_HOST", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(taken.getsockname()[1]))
        assert accepted(cli) == {"metrics": False}
    assert accepted(cli) == accepted(cli) == {"metrics": None}


def test_no_setting_is_left_out(cli):
    shown = json.loads(cli("doctor", "--json").out)["settings"]
    in_code_only = {"views", "tracer_provider", "meter_provider", "instrument"}
    assert set(inspect.signature(otel_ml.init).parameters) - in_code_only <= set(shown)


def test_other_packages_adapters_and_a_frameworks_broken_pin(cli, tmp_path, monkeypatch):
    (tmp_path / "trees.py").write_text("raise AssertionError")
    (folder := tmp_path / "trees-2.0.dist-info").mkdir()
    pins = ("numpy<1,!=0.5", "psutil>1", "numpy<0.1; extra == 'old'", "absent")
    (folder / "METADATA").write_text(
        "Name: trees\nVersion: 2.0" + "".join(f"\nRequires-Dist: {p}" for p in pins)
    )
    (folder / "entry_points.txt").write_text("[otel_ml.adapters]\ntrees = trees:Ours\ntorch = trees:Clashing")
    monkeypatch.syspath_prepend(tmp_path)
    found = json.loads(cli("doctor", "--json").out)
    assert found["frameworks"]["trees"] == {
        "distribution": "trees",
        "version": "2.0",
        "adapter": "on, from trees",
    }
    assert found["frameworks"]["torch (trees)"]["adapter"].startswith("not used: ")
    (pin,) = (each for each in found["broken_pins"] if each.startswith("trees"))
    assert pin.endswith('Try: pip install otel-ml "numpy<1"') and "trees needs numpy<1" in cli("doctor").out
