"""What one rank of 1,024 sends and stores in an hour, and what the Collector needs for all of them.

The hour and the model are those of `volume.py`. The parameters are DTensors on a mesh of 1,024 whose other
ranks are PyTorch's fake ones: replicated, as under DDP, or sharded, as under FSDP2. With `--collector`, the
requests of one minute are then sent again under each rank's name, through collector-large.yaml.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import requests
import volume
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

sys.path.append(str(Path(__file__).parents[1]))

from tests.backends import servers

RANKS, STEP_SECONDS = 1024, 0.5
KINDS = {"/v1/metrics": ExportMetricsServiceRequest, "/v1/traces": ExportTraceServiceRequest}


def as_model(rank, sharded):
    import torch
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    mesh, model = init_device_mesh("cpu", (RANKS,)), torch.nn.Module()

    def prepare(tensors):
        import otel_ml
        from otel_ml.recording import active

        active.run.recorder.pipeline.budget.own_share = lambda: 1.0  # Other programs slow no simulated step.
        for name, values in tensors.items():
            own = torch.from_numpy(values[: -(-values.size // RANKS)] if sharded else values)
            spread = DTensor.from_local(own, mesh, [Shard(0) if sharded else Replicate()])
            model.register_parameter(name.replace(".", "_"), parameter := torch.nn.Parameter(spread))
            parameter.grad = spread
        otel_ml.watch(model, "M")
        return lambda: None

    return prepare


def renamed(request, rank):
    """In place."""
    pending = [request]
    while pending:
        for field, value in pending.pop().ListFields():
            if field.name == "attributes":
                for attribute in value:
                    if attribute.key == "ml.rank":
                        attribute.value.int_value = rank
                    elif attribute.key == "service.instance.id":
                        attribute.value.string_value = f"copy-{rank}"
            elif field.message_type is not None:
                pending += [value] if hasattr(value, "ListFields") else value
    return request.SerializeToString()


def load_collector(stack, sent):
    """The ranks' numbers all take two bytes, so that one can be put in place of another."""
    session, collector = requests.Session(), psutil.Process(stack.processes[-1].pid)
    before, total = sum(collector.cpu_times()[:2]), 0
    for path, body in sent:
        template = renamed(KINDS[path].FromString(body), 9999)
        for rank in range(1000, 1000 + RANKS):
            own = template.replace(b"copy-9999", b"copy-%d" % rank)
            own = own.replace(b"\x18\x8f\x4e", bytes([0x18, rank & 127 | 128, rank >> 7]))
            headers = {"Content-Type": "application/x-protobuf"}
            session.post(stack.http + path, own, headers=headers).raise_for_status()
            total += len(own)
    copies = 'count(last_over_time(ml_step_duration_seconds_count{instance=~"copy.*"}[2h]))'
    servers.eventually(lambda: stack.prometheus.value(copies) == RANKS, 600)
    series = stack.prometheus.api(
        "series", **{"match[]": '{instance="copy-1000"}', "start": time.time() - 7200}
    )
    seconds, peak = sum(collector.cpu_times()[:2]) - before, collector.memory_info().rss
    print(
        f"all ranks: {total / 1e6:.0f} MB in {len(sent) * RANKS:,} requests, {len(series)} series a rank kept"
    )
    print(f"Collector: {seconds:.1f} s of CPU, {peak / 1e6:.0f} MB resident")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--sharded", action="store_true")
    parser.add_argument("--collector", action="store_true")
    options, sizes, sent = parser.parse_args(), Counter(), []
    with servers.stack("collector-large.yaml") as stack, tempfile.TemporaryDirectory() as folder:
        direct = {"/v1/metrics": stack.prometheus.endpoint, "/v1/traces": stack.jaeger.http}
        for path, endpoint in direct.items():
            proxy = volume.counting_proxy(endpoint, sizes, sent)
            os.environ[f"OTEL_EXPORTER_OTLP_{path[4:].upper()}_ENDPOINT"] = proxy + path
        volume.train(STEP_SECONDS, None, as_model(options.rank, options.sharded), out_dir=folder)
        series = stack.prometheus.api("series", **{"match[]": '{job!=""}', "start": time.time() - 7200})
        files = [path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()]
        sending = ", ".join(f"{path[4:]} {sizes[path] / 1e6:.2f} MB" for path in direct)
        print(f"one rank: {len(series):,} series; {sending}; {sum(files) / 1e6:.2f} MB in {len(files)} files")
        if options.collector:
            load_collector(
                stack, [next(each for each in sent[len(sent) // 2 :] if each[0] == path) for path in direct]
            )


if __name__ == "__main__":
    main()
