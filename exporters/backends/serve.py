"""Run Jaeger, Prometheus and a Collector on loopback, from the configs beside this file.

`make backends` builds them and runs this. Each port is a variable, as named in PORTS. Nothing is kept.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-ml"
JAEGER, PROMETHEUS = CACHE / "jaeger/bin/jaeger", CACHE / "prometheus/bin/prometheus"
JAEGER_UI = CACHE / "jaeger_ui/bin/jaeger-query"

PORTS = {
    "COLLECTOR_GRPC_PORT": 4317,
    "COLLECTOR_HTTP_PORT": 4318,
    "JAEGER_GRPC_PORT": 14317,
    "JAEGER_HTTP_PORT": 14318,
    "JAEGER_QUERY_PORT": 16686,
    "JAEGER_QUERY_GRPC_PORT": 16685,
    "JAEGER_STORAGE_PORT": 17271,
    "JAEGER_UI_PORT": 16696,
    "JAEGER_UI_GRPC_PORT": 16697,
    "JAEGER_UI_ADMIN_PORT": 16698,
    "PROMETHEUS_PORT": 9090,
}
_PATIENCE = 60


class Failure(Exception):
    pass


@contextlib.contextmanager
def server(
    command: Sequence[object], variables: Mapping[str, object], port: int, path: str | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs in a folder of its own, and is entered once the port is open and `path` answers."""
    with tempfile.TemporaryDirectory(prefix="otel-ml-backend-") as folder, tempfile.TemporaryFile() as log:
        # None of the caller's variables: its OTEL_* would make the server export telemetry of its own.
        environment = {"HOME": folder, **{name: str(value) for name, value in variables.items()}}
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + _PATIENCE
            while not _answers(port, path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Failure(
                        f"{command[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}"
                    )
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
            process.wait()


def _answers(port: int, path: str | None) -> bool:
    try:
        socket.create_connection(("127.0.0.1", port), 1).close()
        if path is not None:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"http://127.0.0.1:{port}{path}", timeout=5).close()
    except OSError:
        return False
    return True


def prometheus(
    port: int, config: Path = HERE / "prometheus.yml", receiver: bool = True
) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    command = [PROMETHEUS, f"--config.file={config}", "--enable-feature=exemplar-storage"]
    command += [f"--web.listen-address=127.0.0.1:{port}", f"--web.external-url=http://127.0.0.1:{port}"]
    return server(command + ["--web.enable-otlp-receiver"] * receiver, {}, port, "/-/ready")


def jaeger_ui(ports: Mapping[str, int]) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    """By default it would listen on every interface, and trace itself."""
    flags = {
        "grpc-storage.server": "JAEGER_STORAGE_PORT",
        "query.http-server.host-port": "JAEGER_UI_PORT",
        "query.grpc-server.host-port": "JAEGER_UI_GRPC_PORT",
        "admin.http.host-port": "JAEGER_UI_ADMIN_PORT",
    }
    command = [JAEGER_UI, *(f"--{flag}=127.0.0.1:{ports[name]}" for flag, name in flags.items())]
    return server(
        command, {"SPAN_STORAGE_TYPE": "grpc-plugin", "JAEGER_DISABLED": "true"}, ports["JAEGER_UI_PORT"]
    )


@contextlib.contextmanager
def backends(
    ports: Mapping[str, int], config: str = "collector.yaml"
) -> Iterator[list[subprocess.Popen[bytes]]]:
    for name, port in ports.items():
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except (OSError, OverflowError):
            raise Failure(f"port {port} cannot be used: stop what has it, or set {name}") from None
    jaeger, collector = ([JAEGER, "--config", HERE / name] for name in ("jaeger.yaml", config))
    with (
        prometheus(ports["PROMETHEUS_PORT"]) as first,
        server(jaeger, ports, ports["JAEGER_HTTP_PORT"]) as second,
        server(collector, ports, ports["COLLECTOR_HTTP_PORT"]) as third,
    ):
        yield [first, second, third]


def main() -> None:
    ports = {name: int(os.environ.get(name) or port) for name, port in PORTS.items()}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        processes = stack.enter_context(backends(ports))
        address = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        print(f"export OTEL_EXPORTER_OTLP_ENDPOINT={address['COLLECTOR_HTTP_PORT']}\n")
        if JAEGER_UI.exists():
            processes.append(stack.enter_context(jaeger_ui(ports)))
            print(f"Jaeger's pages    {address['JAEGER_UI_PORT']}")
        print(f"Jaeger's API      {address['JAEGER_QUERY_PORT']}/api/services")
        print(f"Prometheus's API  {address['PROMETHEUS_PORT']}/api/v1/query?query=ml_loss")
        print("\nCtrl-C stops them.", flush=True)
        while all(process.poll() is None for process in processes):
            time.sleep(0.5)
        raise Failure("a server has stopped")


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, ValueError) as failure:
        sys.exit(str(failure))
