"""Summarise and export all weights and gradients of the transformer, beside TensorBoard's histograms of them.

Process CPU time for one step, with every thread counted up to the last write, and diagnosis on. The steps are
marked by hand and hold no other work. Between them the weights are updated and the program sleeps, so that
none finds the caches warm. Each run of ours is checked to have recorded every histogram and reduction.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import torch
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from transformer import BATCH, WORDS, Transformer

import otel_ml

TARGET, PAUSE, TENSORBOARD_STEPS = 15, 0.05, 2


class Backend(HTTPServer):
    """Keeps the metrics that it is sent. Its own CPU time is no part of ours."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/metrics":
                self.server.bodies.append(body)
            self.server.seconds = time.thread_time()
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.bodies, self.seconds = [], 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()


def tensors_of(model):
    for path, parameter in model.named_parameters():
        yield f"Transformer_{path}", parameter
        yield f"gradient/Transformer_{path}", parameter.grad


def measure(model, dump, close, steps, elsewhere=lambda: 0.0):
    """Seconds for each step after the first, which sets things up."""
    dump(0)
    time.sleep(4 * PAUSE)
    start, updating = time.process_time() - elsewhere(), 0.0
    for step in range(1, steps + 1):
        before = time.thread_time()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad, alpha=0.001)
        updating += time.thread_time() - before
        time.sleep(PAUSE)
        dump(step)
    close()
    return (time.process_time() - elsewhere() - start - updating) / steps


def with_tensorboard(model, steps):
    from torch.utils.tensorboard import SummaryWriter

    def dump(step):
        for name, tensor in tensors_of(model):
            writer.add_histogram(name, tensor, step)

    with tempfile.TemporaryDirectory() as folder:
        writer = SummaryWriter(folder)
        return measure(model, dump, writer.close, min(steps, TENSORBOARD_STEPS))


def with_otel_ml(model, steps, folder, elsewhere=lambda: 0.0):
    def dump(step):
        with otel_ml.step():
            pass

    otel_ml.init(folder, save_interval=1, quiet=True)
    otel_ml.watch(model)
    return measure(model, dump, otel_ml.shutdown, steps, elsewhere)


def to_folder(model, steps):
    with tempfile.TemporaryDirectory() as folder:
        seconds = with_otel_ml(model, steps, folder)
        run = otel_ml.open_run(folder)
        for name, tensor in tensors_of(model):
            stored, expected = run.tensor(name), otel_ml.summarize(tensor)
            assert stored.summary_steps() == stored.steps() == list(range(steps + 1)), name
            assert stored.summary(steps) == expected and stored.reduction_value(steps, "l2") == expected.l2
        files = sorted(Path(folder).glob("otel/**/metrics*"))
        check_points(
            model, steps, [json.loads(line) for file in files for line in file.read_text().splitlines()]
        )
    return seconds


def to_otlp(model, steps):
    with Backend() as backend:
        with mock.patch.dict(
            os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{backend.server_port}"
        ):
            seconds = with_otel_ml(model, steps, None, lambda: backend.seconds)
        backend.shutdown()
    requests = map(ExportMetricsServiceRequest.FromString, backend.bodies)
    check_points(model, steps, map(MessageToDict, requests))
    return seconds


def check_points(model, steps, documents):
    """Each step has every value in a bucket, and five reductions for each tensor."""
    values = reductions = 0
    scopes = (scope for each in documents for scope in each["resourceMetrics"][0]["scopeMetrics"])
    for metric in (metric for scope in scopes for metric in scope["metrics"]):
        if metric["name"] == "ml.reduction":
            reductions += len(metric["gauge"]["dataPoints"])
        elif metric["name"].startswith("ml.tensor."):
            for point in metric["exponentialHistogram"]["dataPoints"]:
                signs = (point.get(sign, {}).get("bucketCounts", ()) for sign in ("positive", "negative"))
                values += int(point.get("zeroCount", 0)) + sum(int(count) for each in signs for count in each)
    sizes = [tensor.numel() for _, tensor in tensors_of(model)]
    assert (values, reductions) == ((steps + 1) * sum(sizes), (steps + 1) * 5 * len(sizes))


def summaries_alone(model, steps):
    tensors = [tensor for _, tensor in tensors_of(model)]
    return measure(model, lambda step: list(map(otel_ml.summarize, tensors)), lambda: None, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, (tokens, targets) = Transformer(), torch.randint(WORDS, (2, BATCH, 32))
    torch.nn.functional.cross_entropy(model(tokens), targets.flatten()).backward()
    cases = {
        "TensorBoard": with_tensorboard,
        "otel-ml, to a run folder": to_folder,
        "otel-ml, to OTLP": to_otlp,
        "  of which summarize": summaries_alone,
    }
    rounds = [[1e3 * case(model, options.steps) for case in cases.values()] for _ in range(options.rounds)]

    sizes = [tensor.numel() for _, tensor in tensors_of(model)]
    print(f"{len(sizes)} tensors, {sum(sizes):,} values; medians of {options.rounds} rounds")
    print(f"{'':26}{'ms a step':>10}{'x faster':>10}{'lowest':>8}{'highest':>8}")
    for column, name in enumerate(cases):
        ratios = [each[0] / each[column] for each in rounds]
        spent, ratio = statistics.median(each[column] for each in rounds), statistics.median(ratios)
        verdict = f"  target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}" * name.startswith("otel-ml")
        print(f"{name:26}{spent:10.1f}{ratio:10.1f}{min(ratios):8.1f}{max(ratios):8.1f}{verdict}")


if __name__ == "__main__":
    main()
