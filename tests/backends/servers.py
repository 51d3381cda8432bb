"""Real Jaeger, Prometheus and Collector, started as `make backends` starts them, and their query APIs."""

import contextlib
import runpy
import time
from types import SimpleNamespace

import requests

from tests.recorded import ROOT
from tests.tools import free_ports, program

CONFIGS = ROOT / "exporters" / "backends"
serve = SimpleNamespace(**runpy.run_path(str(CONFIGS / "serve.py")))


def eventually(ask, seconds=30):
    """The first answer that is true. A Collector answers before it has passed anything on."""
    deadline = time.monotonic() + seconds
    while not (answer := ask()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return answer


def get(url, **parameters):
    response = requests.get(url, parameters, timeout=60)
    assert response.ok, response.text
    return response.json()["data"]


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.endpoint = f"{self.url}/api/v1/otlp"

    def api(self, path, **parameters):
        return get(f"{self.url}/api/v1/{path}", **parameters)

    def query(self, query, at=None):
        return self.api("query", query=query, time=at)["result"]

    def value(self, query, at=None):
        found = self.query(query, at)
        assert len(found) <= 1
        return float(found[0]["value"][1]) if found else None

    def curve(self, selector, window="1h"):
        """The one series' times and values."""
        found = self.query(f"{selector}[{window}]")
        assert len(found) <= 1
        return [(at, float(value)) for series in found for at, value in series["values"]]


class Jaeger:
    def __init__(self, ports):
        self.url = f"http://127.0.0.1:{ports['JAEGER_QUERY_PORT']}"
        self.http, self.grpc = (f"http://127.0.0.1:{ports[f'JAEGER_{p}_PORT']}" for p in ("HTTP", "GRPC"))

    def find(self, service, tags="{}", **parameters):
        """Each trace as its spans, whose tags are keys of their own."""
        traces = get(f"{self.url}/api/traces", service=service, tags=tags, limit=10_000, **parameters)
        return [_spans(trace) for trace in traces or ()]

    def trace(self, trace_id):
        return _spans(get(f"{self.url}/api/traces/{trace_id}")[0])


def _spans(trace):
    spans = sorted(trace["spans"], key=lambda span: (span["startTime"], -span["duration"]))
    return [{**span, **{tag["key"]: tag["value"] for tag in span["tags"]}} for span in spans]


@contextlib.contextmanager
def stack(collector="collector.yaml"):
    program("jaeger", "jaeger"), program("prometheus", "prometheus")
    ports = dict(zip(serve.PORTS, free_ports(len(serve.PORTS)), strict=True))
    with serve.backends(ports, collector) as processes:
        http, grpc = (f"http://127.0.0.1:{ports[f'COLLECTOR_{p}_PORT']}" for p in ("HTTP", "GRPC"))
        prometheus = Prometheus(ports["PROMETHEUS_PORT"])
        yield SimpleNamespace(
            jaeger=Jaeger(ports),
            prometheus=prometheus,
            http=http,
            grpc=grpc,
            ports=ports,
            processes=processes,
        )


@contextlib.contextmanager
def prometheus(folder, config="", receiver=True):
    """With no config it is as Prometheus ships: it takes nothing out of order."""
    program("prometheus", "prometheus")
    (folder / "prometheus.yml").write_text(config)
    (port,) = free_ports(1)
    with serve.prometheus(port, folder / "prometheus.yml", receiver):
        yield Prometheus(port)
