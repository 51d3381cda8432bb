"""A wrong port, protocol, path or certificate costs one warning that names it, and training goes on."""

import pytest
import trustme
import yaml

from tests.backends import servers
from tests.backends.servers import CONFIGS, eventually, serve
from tests.recorded import warnings_in
from tests.tools import free_ports

SCRIPT = """
    import time, otel_ml
    for number in otel_ml.steps(range(15)):
        otel_ml.save_scalar("loss", 1)
        time.sleep(0.03)
    print("trained")
"""
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": 50, "OTEL_BSP_SCHEDULE_DELAY": 50}
GRPC = {"_PROTOCOL": "grpc"}


@pytest.fixture
def warning(train):
    def warning(endpoint, **variables):
        result = train(SCRIPT, endpoint, **OFTEN, **variables)
        assert result.stdout == "trained\n"
        assert len(result.stderr.splitlines()) < 15, result.stderr
        (only,) = warnings_in(result)
        return only

    return warning


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_closed_port(warning, protocol):
    said = warning(f"http://user:secret@127.0.0.1:{free_ports(1)[0]}", _PROTOCOL=protocol)
    assert "Check the port" in said and "secret" not in said


def test_the_other_protocol(backends, warning):
    assert "the protocol" in warning(backends.grpc)
    assert "PROTOCOL=http/protobuf" in warning(backends.http, **GRPC)
    assert "must be grpc or http/protobuf" in warning(backends.http, _PROTOCOL="http/json")


def test_a_wrong_path(backends, warning, tmp_path):
    assert "the path is wrong" in warning(f"{backends.http}/v1/traces")
    assert "a web page" in warning(backends.jaeger.url)
    assert "must start with http://" in warning(backends.http.removeprefix("http://"))
    with servers.prometheus(tmp_path, receiver=False) as prometheus:
        assert "--web.enable-otlp-receiver" in warning(prometheus.endpoint, OTEL_TRACES_EXPORTER="none")


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_jaeger_alone_costs_one_warning_and_loses_nothing(backends, train, run_id, protocol):
    result = train(
        SCRIPT, getattr(backends.jaeger, protocol), **OFTEN, **(GRPC if protocol == "grpc" else {})
    )
    assert ["OTEL_METRICS_EXPORTER=none" in each for each in warnings_in(result)] == [True]
    assert "  sent " in result.stderr and "  lost " not in result.stderr
    assert len(backends.jaeger.find(run_id)) == 15


def test_so_does_prometheus_alone(plain_prometheus, warning, run_id):
    assert "OTEL_TRACES_EXPORTER=none" in warning(plain_prometheus.endpoint)
    assert plain_prometheus.value(f'ml_step_duration_seconds_count{{ml_run_id="{run_id}"}}') == 15


@pytest.fixture(scope="module")
def secure(backends, tmp_path_factory):
    """A Collector that wants TLS and a client certificate."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    files = {"authority": authority.cert_pem, "stranger": trustme.CA().cert_pem}
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1")
        files |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    paths = {name: str(folder / name) for name in files}
    for name, blob in files.items():
        blob.write_to_path(paths[name])
    config = yaml.safe_load((CONFIGS / "collector.yaml").read_text())
    tls = {
        "cert_file": paths["server"],
        "key_file": paths["server_key"],
        "client_ca_file": paths["authority"],
    }
    for protocol in config["receivers"]["otlp"]["protocols"].values():
        protocol["tls"] = dict(tls)
    (folder / "collector.yaml").write_text(yaml.safe_dump(config))
    grpc, http = free_ports(2)
    ports = {**backends.ports, "COLLECTOR_GRPC_PORT": grpc, "COLLECTOR_HTTP_PORT": http}
    with serve.server([serve.JAEGER, "--config", folder / "collector.yaml"], ports, http):
        yield {"grpc": f"https://127.0.0.1:{grpc}", "http/protobuf": f"https://127.0.0.1:{http}", **paths}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_certificates(backends, secure, train, warning, run_id, protocol):
    endpoint, trusted = secure[protocol], {"_PROTOCOL": protocol, "_CERTIFICATE": secure["authority"]}
    assert "certificate is not trusted" in warning(endpoint, **trusted | {"_CERTIFICATE": secure["stranger"]})
    assert "cannot be read" in warning(endpoint, **trusted | {"_CERTIFICATE": "missing.pem"})
    assert "client certificate" in warning(endpoint, **trusted)
    assert "https://" in warning(endpoint.replace("https", "http"), _PROTOCOL=protocol)
    plain = backends.grpc if protocol == "grpc" else backends.http
    assert "does not speak TLS" in warning(plain.replace("http", "https"), _PROTOCOL=protocol)

    client = {"_CLIENT_CERTIFICATE": secure["client"], "_CLIENT_KEY": secure["client_key"]}
    assert not warnings_in(
        train(SCRIPT, endpoint, **trusted, **client, REQUESTS_CA_BUNDLE=secure["stranger"])
    )
    eventually(lambda: len(backends.jaeger.find(run_id)) == 15)


def test_grpc_with_no_scheme_needs_insecure(backends, train, warning):
    bare = backends.grpc.removeprefix("http://")
    assert "does not speak TLS" in warning(bare, **GRPC)
    assert not warnings_in(train(SCRIPT, bare, **GRPC, _INSECURE="true"))
