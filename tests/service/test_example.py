"""The FastAPI example under uvicorn, read back from real Jaeger and Prometheus."""

from tests.backends.servers import eventually
from tests.service.servers import serving, uvicorn

TRACE = "5b8aa5a2d2c872e8321cf37308d69df2"
STAGES = ("preprocess", "Classifier", "postprocess")

# As gunicorn's --preload does: import, warm up, and then fork the workers.
PRELOAD = """
import os, signal, socket, sys
import uvicorn
import serve_digits

for number in range(5):
    serve_digits.classify(number)
listening = socket.create_server(("127.0.0.1", int(sys.argv[1])))
workers = []
for _ in range(2):
    workers.append(os.fork())
    if not workers[-1]:
        uvicorn.Server(uvicorn.Config(serve_digits.app, access_log=False)).run([listening])
        sys.exit()
signal.signal(signal.SIGTERM, lambda *caught: [os.kill(each, signal.SIGTERM) for each in workers])
for each in workers:
    os.waitpid(each, 0)
"""


def variables(backends, service):
    return {"OTEL_SERVICE_NAME": service, "OTEL_EXPORTER_OTLP_ENDPOINT": backends.http}


def load_both_workers(server):
    """Returns how many requests that took. Only one in ten of them is sampled."""
    sent, seen = 0, set()

    def both_have_served():
        nonlocal sent
        assert server.load(f"/digits/{number}" for number in range(100)) == [200] * 100
        sent += 100
        for _ in range(10):
            if figures := server.get("/stats").json():
                seen.add((sent, figures["classify"]["count"], figures["classify"]["duration"]["sum"]))
        return sum(each[0] == sent for each in seen) == 2

    eventually(both_have_served, 120)
    return sent


def counted(backends, service, name, labels=""):
    selector = f'job="{service}", ml_pipeline_name="classify", ml_component_name="{name}", {labels}'
    found = backends.prometheus.query(f"ml_component_duration_seconds_count{{{selector}}}")
    return [int(series["value"][1]) for series in found]


def test_two_workers_under_load(backends, tmp_path):
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": 0.1}
    arguments = uvicorn("serve_digits:app", 2)
    with serving(arguments, tmp_path, 2, **variables(backends, "spawned"), **sampler) as server:
        sent = load_both_workers(server) + 1
        assert server.load(["/digits/5000"] * 3) == [404] * 3
        answer = server.get("/digits/7", headers={"traceparent": f"00-{TRACE}-051581bf3cb55c13-01"})
        assert answer.json()["digit"] == 7

    def whole_trace():
        traces = backends.jaeger.find("spawned")
        return next((spans for spans in traces if spans[0]["traceID"] == TRACE and len(spans) == 7), None)

    spans = eventually(whole_trace)
    names = {span["spanID"]: span["operationName"] for span in spans}
    assert {span["operationName"]: names.get(span["references"][0]["spanID"]) for span in spans} == {
        "GET /digits/{number}": None,
        "classify": "GET /digits/{number}",
        **dict.fromkeys(STAGES, "classify"),
        "predict step": "Classifier",
        "forward": "predict step",
    }
    traces = backends.jaeger.find("spawned")
    assert all(spans[0]["operationName"].startswith("GET") for spans in traces)
    assert sum(spans[0]["operationName"].startswith("GET /digits") for spans in traces) < sent / 3

    for name in ("classify", *STAGES):
        eventually(lambda name=name: sum(counted(backends, "spawned", name, 'error_type=""')) == sent)
        assert len(counted(backends, "spawned", name, 'error_type=""')) == 2
    assert sum(counted(backends, "spawned", "classify", 'error_type="IndexError"')) == 3
    buckets = 'ml_component_duration_seconds_bucket{job="spawned", ml_component_name="postprocess"}'
    assert len(backends.prometheus.query(f"sum by (le) ({buckets})")) == 5
    assert not (tmp_path / "otel-ml-runs").exists()


def test_workers_that_were_forked(backends, tmp_path):
    with serving(["-c", PRELOAD, "{}"], tmp_path, 2, **variables(backends, "forked")) as server:
        sent = load_both_workers(server)
    eventually(lambda: sum(counted(backends, "forked", "Classifier")) == sent + 5)
    assert len(counts := counted(backends, "forked", "Classifier")) == 3 and 5 in counts
    eventually(lambda: len(backends.jaeger.find("forked", operation="classify")) == sent + 5)
    for spans in backends.jaeger.find("forked", operation="classify"):
        assert [span["operationName"] for span in spans].count("Classifier") == 1
