"""`/metrics`, for a Prometheus that scrapes."""

from __future__ import annotations

import os
import socket
import socketserver
import sys
import threading
import weakref
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from otel_ml._faults import contain
from otel_ml._threads import Background

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OPEN_METRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/metrics", "/"):
            self.send_error(404)
            return
        threading.current_thread().name = "otel-ml scrape"
        open_metrics = "application/openmetrics-text" in self.headers.get("Accept", "")
        body = self.server.page(open_metrics).encode(errors="replace")
        self.send_response(200)
        self.send_header("Content-Type", _OPEN_METRICS if open_metrics else _TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class Server(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, which looks its own name up as it starts. Raises OSError if the port is taken."""

    daemon_threads, block_on_close = True, False
    allow_reuse_address = sys.platform != "win32"  # There it would let two processes share the port.

    def __init__(self, host: str, port: int, page: Callable[[bool], str]) -> None:
        self.page = page
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host.strip("[]"), port), _Handler)
        _servers.add(self)
        Background("otel-ml /metrics", self.serve_forever, 0.2).start()

    def handle_error(self, request: object, client_address: object) -> None:
        if isinstance(error := sys.exc_info()[1], Exception) and not isinstance(error, OSError):
            contain(error, "serving /metrics")

    def close(self) -> None:
        self.shutdown()
        self.server_close()


_servers: weakref.WeakSet[Server] = weakref.WeakSet()


def _after_fork() -> None:
    for server in list(_servers):
        server.socket.close()  # Or a loader's worker would keep the port after the run has ended.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
