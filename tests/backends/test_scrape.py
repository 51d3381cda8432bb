import gc
import math
import socket

import numpy as np
import pytest
import requests
from opentelemetry.sdk import metrics
from prometheus_client.openmetrics import parser as open_metrics
from prometheus_client.parser import text_string_to_metric_families

import otel_ml
from tests.backends import servers
from tests.backends.servers import eventually
from tests.tools import free_ports

VALUES = np.random.default_rng(0).standard_normal(100_000)
ODD = 'a "b"\\\nc'


@pytest.fixture
def port(monkeypatch):
    (port,) = free_ports(1)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "prometheus")
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_HOST", "127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port))
    return port


def train(steps):
    for number in otel_ml.steps(range(steps)):
        otel_ml.save_scalar("loss", number)
        otel_ml.save_scalar(ODD, math.nan)
        otel_ml.save_tensor("w", VALUES, "weights")
        otel_ml.save_tensor("nothing", np.full(2, np.nan), "weights")


def samples(port, parse=text_string_to_metric_families, **headers):
    text = requests.get(f"http://127.0.0.1:{port}/metrics", headers=headers, timeout=60).text
    return [sample for family in parse(text) for sample in family.samples]


def value(found, name, **labels):
    (only,) = [each.value for each in found if each.name == name and each.labels.items() >= labels.items()]
    return only


def test_each_scrape_is_up_to_date_and_the_port_is_freed(record, port):
    with record(run_id="scraped"):
        train(5)
        found = samples(port)
        assert value(found, "ml_step_duration_seconds_count", ml_run_id="scraped", ml_mode="train") == 5
        assert value(found, "ml_loss") == 4 and math.isnan(value(found, "ml_scalar", ml_scalar_name=ODD))
        for q in (0.01, 0.25, 0.99):
            quantile = value(found, "ml_tensor_weights_quantile", quantile=str(q), ml_tensor_name="w")
            assert quantile == pytest.approx(np.quantile(VALUES, q), rel=0.09)
        train(3)
        found = samples(
            port, open_metrics.text_string_to_metric_families, Accept="application/openmetrics-text"
        )
        assert value(found, "ml_step_duration_seconds_count") == 8
        assert any(each.exemplar for each in found) == hasattr(metrics, "Exemplar")
        assert requests.get(f"http://127.0.0.1:{port}/other", timeout=60).status_code == 404
    socket.create_server(("127.0.0.1", port)).close()


def test_prometheus_scrapes_the_names_that_it_gives_to_otlp(record, port, backends, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "prometheus,otlp")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", f"{backends.prometheus.endpoint}/v1/metrics")
    job = f"{{job_name: j, scrape_interval: 200ms, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}"
    with servers.prometheus(tmp_path, f"scrape_configs: [{job}]") as scraper, record(run_id="both ways"):
        train(5)
        gc.collect()
        eventually(lambda: scraper.value("ml_step_duration_seconds_count") == 5)
        assert scraper.value("up") == 1
        scraped = {each["metric"]["__name__"] for each in scraper.query('{ml_run_id="both ways"}')}
    pushed = {each["metric"]["__name__"] for each in backends.prometheus.query('{ml_run_id="both ways"}')}
    assert scraped ^ pushed == {"ml_tensor_weights", "ml_tensor_weights_quantile", "ml_tensor_weights_values"}


def test_a_hosts_ranks_serve_on_consecutive_ports(record, port, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port - 3))
    monkeypatch.setenv("LOCAL_RANK", "3")
    with record():
        train(1)
        assert value(samples(port), "ml_step_duration_seconds_count") == 1


def test_a_port_that_is_taken_costs_one_warning(record, port, warnings_said):
    with socket.create_server(("127.0.0.1", port)), record() as recorded:
        list(otel_ml.steps(range(3)))
    assert ["cannot be served" in each for each in warnings_said()] == [True]
    assert recorded.counts == {"train": 3}
