"""An OTLP receiver on loopback, over HTTP and gRPC, that decodes with the official protobuf classes."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.recorded import points_in, spans_in


class Receiver:
    def __init__(self):
        self.traces, self.metrics = [], []
        self.status, self.calls = 200, 0
        self.headers, self.sizes = [], []  # Of each request over HTTP.
        self.script = []  # Answers to give before `status` counts: a status, its headers and its body.
        self.max_bytes = None
        self.answering = threading.Event()
        self.answering.set()

    @property
    def spans(self):
        return list(spans_in(self.traces))

    def points(self, name):
        return [point for point in points_in(self.metrics) if point["metric"] == name]

    def serve_http(self, port=0):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.calls += 1
                receiver.headers.append(self.headers)
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                receiver.sizes.append(len(body))
                receiver.answering.wait(60)
                status, headers, reply = (
                    receiver.script.pop(0) if receiver.script else (receiver.status, {}, b"")
                )
                if len(body) > (receiver.max_bytes or len(body)):
                    status = 413
                if status == 200 and self.path == "/v1/traces":
                    request = trace_service_pb2.ExportTraceServiceRequest.FromString(body)
                    receiver.traces.append(MessageToDict(request))
                elif status == 200:
                    request = metrics_service_pb2.ExportMetricsServiceRequest.FromString(body)
                    receiver.metrics.append(MessageToDict(request))
                self.send_response(status)
                for header in {**headers, "Content-Length": len(reply)}.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.handle_error = lambda *arguments: None  # A client that gave up is no error here.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.stop = lambda: (self.answering.set(), server.shutdown(), server.server_close())
        self.endpoint = f"http://127.0.0.1:{server.server_port}"
        return self

    def serve_grpc(self, port=0):
        class Service:
            def __init__(self, received, response):
                self.Export = lambda request, context: received.append(MessageToDict(request)) or response()

        server = grpc.server(ThreadPoolExecutor(2))
        traces = Service(self.traces, trace_service_pb2.ExportTraceServiceResponse)
        metrics = Service(self.metrics, metrics_service_pb2.ExportMetricsServiceResponse)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        self.endpoint = f"http://127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
        server.start()
        self.stop = lambda: server.stop(0).wait()
        return self


@pytest.fixture
def receiver(request):
    receiver = Receiver().serve_grpc() if getattr(request, "param", "") == "grpc" else Receiver().serve_http()
    yield receiver
    receiver.stop()
