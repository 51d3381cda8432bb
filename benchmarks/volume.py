"""The series and bytes that one rank sends in an hour, for a model with GPT-2 small's parameters.

The hour is simulated: each step moves the clock on and does no work. The weights and gradients have the
real shapes and normal values, and summarising them costs what it really costs, which the budget sees.
"""

import argparse
import os
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import requests
from collector import live_backends

clock = [time.time_ns() - 3600 * 10**9]
real_clock = time.time_ns, time.perf_counter_ns

WIDTH = 768
LAYER = {
    **{f"{norm}.{part}": (WIDTH,) for norm in ("ln_1", "ln_2") for part in ("weight", "bias")},
    "attn.c_attn.weight": (WIDTH, 3 * WIDTH),
    "attn.c_attn.bias": (3 * WIDTH,),
    "attn.c_proj.weight": (WIDTH, WIDTH),
    "attn.c_proj.bias": (WIDTH,),
    "mlp.c_fc.weight": (WIDTH, 4 * WIDTH),
    "mlp.c_fc.bias": (4 * WIDTH,),
    "mlp.c_proj.weight": (4 * WIDTH, WIDTH),
    "mlp.c_proj.bias": (WIDTH,),
}
SHAPES = {
    "wte.weight": (50257, WIDTH),
    "wpe.weight": (1024, WIDTH),
    "ln_f.weight": (WIDTH,),
    "ln_f.bias": (WIDTH,),
    **{f"h.{layer}.{name}": shape for layer in range(12) for name, shape in LAYER.items()},
}


def counting_proxy(endpoint, sizes, sent=None):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            sizes[self.path] += len(body)
            if sent is not None:
                sent.append((self.path, body))
            answer = requests.post(
                endpoint + self.path, body, headers={"Content-Type": "application/x-protobuf"}
            )
            self.send_response(answer.status_code)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def saving_by_hand(tensors):
    import otel_ml

    def save():
        for name, tensor in tensors.items():
            otel_ml.save_tensor(name, tensor, "biases" if name.endswith("bias") else "weights")
            otel_ml.save_tensor(f"gradient/{name}", tensor, "gradients")

    return save


def train(step_seconds, save_interval, prepare=saving_by_hand, **settings):
    """`prepare` is given the tensors, and returns what is to be done on each step that is due."""
    time.time_ns = time.perf_counter_ns = lambda: clock[0]
    import otel_ml
    from otel_ml.recording import active
    from otel_ml.recording.recorder import TICK_SECONDS

    values = np.random.default_rng(0).standard_normal(50257 * WIDTH, np.float32) * 0.02
    tensors = {f"GPT2LMHeadModel_transformer.{k}": values[: np.prod(shape)] for k, shape in SHAPES.items()}
    assert sum(each.size for each in tensors.values()) == 124_439_808
    otel_ml.init(quiet=True, save_interval=save_interval, **settings)
    save = prepare(tensors)
    recorder, minute = active.run.recorder, round(60 / step_seconds)
    for number in otel_ml.steps(range(60 * minute)):
        for phase in ("forward", "backward", "optimizer"):
            with otel_ml.phase(phase):
                clock[0] += int(step_seconds / 3 * 1e9)
        for name in ("loss", "learning_rate", "grad_norm", "batch_size", "tokens"):
            otel_ml.save_scalar(name, 8.0)
        if active.step.get().due:
            save()
        if number % max(round(TICK_SECONDS / step_seconds), 1) == 0:
            recorder.drain()
        if number % minute == minute - 1:
            with recorder.lock:  # A minute has passed, but not by the clock that times the exports.
                for channel in recorder.pipeline.destinations._channels:
                    channel._sent = -1e9
                recorder.tick()
            for channel in recorder.pipeline.destinations._channels:
                if hasattr(channel, "outbox"):  # The run folder's has none of its own.
                    channel.outbox.wait()
    otel_ml.shutdown()
    time.time_ns, time.perf_counter_ns = real_clock


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--step", type=float, default=0.5, help="seconds")
    parser.add_argument("--save-interval", type=int, help="by default, as the time budget allows")
    options, sizes = parser.parse_args(), Counter()
    with live_backends() as (endpoint, prometheus):
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = counting_proxy(endpoint, sizes)
        train(options.step, options.save_interval)
        time.sleep(2)
        steps = prometheus.value("sum(last_over_time(ml_step_duration_seconds_count[2h]))")
        snapshots = prometheus.value("max(count_over_time(ml_tensor_weights[2h]))")
        print(f"{steps:,.0f} steps of {options.step} s, {snapshots:.0f} of them summarised")
        series = prometheus.api("series", **{"match[]": '{job!=""}', "start": time.time() - 7200})
        print(f"{len(series):,} series in Prometheus")
    for signal in ("metrics", "traces"):
        print(f"{signal:8}{sizes[f'/v1/{signal}'] / 1e6:6.1f} MB, uncompressed")


if __name__ == "__main__":
    main()
