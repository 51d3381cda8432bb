"""Retries, sizes and the standard variables, against a receiver that can be told what to answer."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import grpc
import numpy as np
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk import metrics

import otel_ml
from otel_ml.recording import active
from otel_ml.telemetry.sending import stock, variables
from tests.otlp_server import Receiver
from tests.tools import free_ports


@pytest.fixture
def run(receiver, monkeypatch, capsys):
    """Some steps with these variables, which all get OTEL_ in front. Returns the summary."""

    def run(steps=5, body=lambda number: None, **settings):
        for name, value in {"EXPORTER_OTLP_ENDPOINT": receiver.endpoint, **settings}.items():
            monkeypatch.setenv(f"OTEL_{name}", str(value))
        state = random.getstate()
        with otel_ml.init(trace_interval=1, run_id="a long run id"):
            for number in otel_ml.steps(range(steps)):
                body(number)
        assert random.getstate() == state
        return capsys.readouterr().err

    return run


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_a_transient_failure_is_tried_again_and_not_worth_a_warning(run, receiver, warnings_said, status):
    receiver.script = [(status, {}, b"")]
    assert "lost" not in run(METRICS_EXPORTER="none")
    assert (len(receiver.spans), receiver.calls, warnings_said()) == (10, 2, [])


@pytest.mark.parametrize(("status", "cause"), [(400, "was refused"), (401, "HEADERS"), (302, "redirects")])
def test_a_refusal_is_not(run, receiver, warnings_said, status, cause):
    receiver.script = [(status, {"Location": "/"}, b"")]
    assert "10 spans" in run(METRICS_EXPORTER="none")
    assert receiver.calls == 1 and [cause in each for each in warnings_said()] == [True]


def test_the_server_says_how_long_to_wait(run, receiver):
    receiver.script, times = [(429, {"Retry-After": "1"}, b"")], []

    def body(number):
        if number == 1:
            times.append(time.monotonic())
            until(lambda: receiver.calls == 2)
            times.append(time.monotonic())

    run(2, body, METRICS_EXPORTER="none", BSP_SCHEDULE_DELAY=50)
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_server_that_comes_up_late_gets_everything_in_order(run, warnings_said, protocol):
    late, (port,) = Receiver(), free_ports(1)

    def body(number):
        otel_ml.save_scalar("loss", number)
        time.sleep(0.03)
        if number == 10:
            until(warnings_said)
            (late.serve_grpc if protocol == "grpc" else late.serve_http)(port)

    endpoint = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "EXPORTER_OTLP_PROTOCOL": protocol}
    assert "lost" not in run(20, body, METRIC_EXPORT_INTERVAL=50, **endpoint)
    late.stop()
    assert [point["asDouble"] for point in late.points("ml.loss")] == list(range(20))
    assert len(late.spans) == 40 and len(warnings_said()) == 1


def test_the_queue_is_bounded_and_its_losses_become_a_metric(run, receiver, warnings_said):
    metrics_receiver = Receiver().serve_http()
    receiver.answering.clear()

    def body(number):
        active.run.recorder.drain()
        if number == 59:
            receiver.answering.set()

    sizes = {"BSP_MAX_QUEUE_SIZE": 20, "BSP_MAX_EXPORT_BATCH_SIZE": 4}
    run(60, body, EXPORTER_OTLP_METRICS_ENDPOINT=f"{metrics_receiver.endpoint}/v1/metrics", **sizes)
    metrics_receiver.stop()
    dropped = metrics_receiver.points("ml.telemetry.dropped")[-1]
    assert dropped["ml.signal"] == "traces" and 90 <= int(dropped["asInt"]) <= 120 - len(receiver.spans)
    assert receiver.spans[-1]["ml.step"] == 59 and len(warnings_said()) == 1
    assert max(len(each["resourceSpans"][0]["scopeSpans"][0]["spans"]) for each in receiver.traces) == 4


def test_a_request_that_is_too_large_is_split(run, receiver, warnings_said):
    receiver.max_bytes = 5000
    assert "lost" not in run(200, lambda number: otel_ml.save_scalar("loss", number), ML_RULES="all=off")
    assert len(receiver.spans) == 400 and not warnings_said()
    assert [point["asDouble"] for point in receiver.points("ml.loss")] == list(range(200))


def test_requests_stay_far_below_the_usual_limit(run, receiver):
    def body(number):
        for index in range(1000):
            otel_ml.save_tensor(f"{index}" + "層" * 900, np.ones(2))

    run(1, body)
    assert sum(receiver.sizes) > 15e6 and max(receiver.sizes) < 3.5 * 2**20


def test_what_a_server_rejects_in_part_is_counted(run, receiver, warnings_said):
    reply = ExportTraceServiceResponse(partial_success={"rejected_spans": 3, "error_message": "over quota"})
    receiver.script = [(200, {}, reply.SerializeToString())]
    summary = run(METRICS_EXPORTER="none")
    assert "3 spans" in summary and "(in part)" in summary and "over quota" in warnings_said()[0]


def test_headers_compression_and_limits_apply(run, receiver, caplog):
    headers = {"EXPORTER_OTLP_HEADERS": "a=all%20of%20them", "EXPORTER_OTLP_METRICS_HEADERS": "a=metrics"}
    run(**headers, EXPORTER_OTLP_TRACES_COMPRESSION=" GZIP ", ATTRIBUTE_VALUE_LENGTH_LIMIT=6)
    sent = {(each["a"], each["Content-Encoding"]) for each in receiver.headers}
    assert sent == {("all of them", "gzip"), ("metrics", None)}
    assert receiver.spans[-1]["ml.run.id"] == "a long" and not caplog.records


@pytest.mark.skipif(not hasattr(metrics, "Exemplar"), reason="OpenTelemetry 1.27 has no exemplars")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"METRICS_EXEMPLAR_FILTER": "always_off"}, False),
        ({"TRACES_SAMPLER": "always_off"}, False),
        ({"TRACES_EXPORTER": "none"}, False),
    ],
)
def test_exemplars_lead_only_to_traces_that_were_sent(run, receiver, settings, expected):
    run(**settings)
    for name in ("ml.step.duration", "ml.phase.duration"):
        exemplars = receiver.points(name)[-1].get("exemplars", [])
        assert bool(exemplars) == expected
        assert {each["spanId"] for each in exemplars} <= {span["spanId"] for span in receiver.spans}


@pytest.mark.parametrize(
    ("given", "url", "timeout"),
    [
        ({"ENDPOINT": " HTTP://h:1/base/ "}, "http://h:1/base/v1/traces", 10),
        ({"ENDPOINT": "http://h?key=1", "TIMEOUT": "2.5"}, "http://h/v1/traces?key=1", 2.5),
        ({"ENDPOINT": "http://h", "TRACES_ENDPOINT": "http://t/own", "TIMEOUT": "3000"}, "http://t/own", 3),
        ({"ENDPOINT": "http://h:4317/ignored", "TIMEOUT": "5", "TRACES_TIMEOUT": "7"}, "http://h:4317", 7),
        ({"PROTOCOL": "grpc", "TIMEOUT": "90"}, "http://localhost:4317", 30),
        ({"TIMEOUT": "soon"}, "http://localhost:4318/v1/traces", 10),
    ],
)
def test_an_endpoint_is_read_as_the_specification_says(monkeypatch, given, url, timeout):
    for suffix, value in given.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{suffix}", value)
    endpoint = variables.endpoint("traces")
    assert (endpoint.url, endpoint.timeout) == (url, timeout)


@pytest.mark.parametrize(
    ("user", "query", "headers", "echo"),
    [
        ("", "", "Authorization=Bearer%20hunter2", "hunter2"),
        ("", "", "a=hunter,Authorization=Bearer hunter+2", "hunter+2"),
        ("me:hunter%402@", "", "", "hunter@2"),
        ("me:hunter2@", "", "", "bWU6aHVudGVyMg=="),
        ("", "?a=1&key=hunter%2F2", "", "hunter/2"),
        ("me:hunter1@", "?key=me@hunter2", "", "me@hunter2"),
    ],
)
def test_a_token_that_the_server_quotes_is_hidden(run, receiver, warnings_said, user, query, headers, echo):
    receiver.script = [(400, {}, f"no such key: {echo}.".encode())]
    endpoint = receiver.endpoint.replace("//", f"//{user}") + query
    summary = run(METRICS_EXPORTER="none", EXPORTER_OTLP_ENDPOINT=endpoint, EXPORTER_OTLP_HEADERS=headers)
    (said,) = warnings_said()
    assert "no such key: ***." in said and "hunter" not in said + summary


@pytest.mark.parametrize(
    ("given", "url", "shown"),
    [
        ("http://h:1?key=a@b", "http://h:1/v1/traces?key=a@b", "http://h:1/v1/traces?***"),
        ("http://a:b?c=d@h", "http://a:b?c=d@h/v1/traces", "http://***@h/v1/traces"),
        ("http://a:b@c@h/p?k=v", "http://a:b@c@h/p/v1/traces?k=v", "http://***@h/p/v1/traces?***"),
        ("me:secret@h:4317", "h:4317", "h:4317"),
    ],
)
def test_credentials_are_told_from_the_host(monkeypatch, given, url, shown):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", given)
    endpoint = variables.endpoint("traces")
    assert (endpoint.url, endpoint.shown) == (url, shown)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_stock_exporters_names_are_otlp_with_that_protocol(run, caplog, protocol):
    other = Receiver().serve_grpc() if protocol == "grpc" else Receiver().serve_http()
    names = dict.fromkeys(("TRACES_EXPORTER", "METRICS_EXPORTER"), f"otlp_proto_{protocol}")
    try:
        assert "OTLP at " in run(EXPORTER_OTLP_ENDPOINT=other.endpoint, **names)
    finally:
        other.stop()
    assert len(other.spans) == 10 and other.points("ml.step.duration")[-1]["count"] == "5"
    run(EXPORTER_OTLP_ENDPOINT=other.endpoint, **names)
    assert ["Check the port" in each.getMessage() for each in caplog.records] == [True]


def wait_asked_by(endpoint):
    link = stock.link("traces", "otlp", endpoint)
    try:
        return link.send(()).wait
    finally:
        link.close()


def test_the_time_to_try_again_may_be_a_date(receiver):
    dates = formatdate(time.time() + 100, usegmt=True), formatdate(0, usegmt=True), "soon"
    receiver.script = [(503, {"Retry-After": each}, b"") for each in dates]
    assert [wait_asked_by(receiver.endpoint) for _ in dates] == [pytest.approx(90, abs=10), 0, 0]


def test_over_grpc_it_is_among_the_details_of_the_status(monkeypatch):
    status = Status(code=14, message="busy")
    status.details.add().Pack(RetryInfo(retry_delay={"seconds": 7}))

    def refuse(request, context):
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode.UNAVAILABLE, "busy")

    methods = {"Export": grpc.unary_unary_rpc_method_handler(refuse)}
    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService", methods
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    try:
        assert wait_asked_by(f"http://127.0.0.1:{port}") == 7
    finally:
        server.stop(0).wait()
