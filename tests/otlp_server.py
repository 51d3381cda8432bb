"""An OTLP receiver on loopback, over HTTP and gRPC, that decodes with the official protobuf classes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.recorded import points_in, spans_in


class Receiver:
    def __init__(self):
        self.traces, self.metrics = [], []
        self.status, self.calls = 200, 0
        self.answering = threading.Event()
        self.answering.set()

    @property
    def spans(self):
        return list(spans_in(self.traces))

    def points(self, name):
        return [point for point in points_in(self.metrics) if point["metric"] == name]

    def serve_http(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.calls += 1
                receiver.answering.wait(60)
                if receiver.status == 200 and self.path == "/v1/traces":
                    receiver.traces.append(
                        MessageToDict(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                    )
                elif receiver.status == 200:
                    request = metrics_service_pb2.ExportMetricsServiceRequest.FromString(body)
                    receiver.metrics.append(MessageToDict(request))
                self.send_response(receiver.status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *arguments: None  # A client that gave up is no error here.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.stop = lambda: (self.answering.set(), server.shutdown(), server.server_close())
        self.endpoint = f"http://127.0.0.1:{server.server_port}"
        return self

    def serve_grpc(self):
        class Service:
            def __init__(self, received, response):
                self.Export = lambda request, context: received.append(MessageToDict(request)) or response()

        server = grpc.server(ThreadPoolExecutor(2))
        traces = Service(self.traces, trace_service_pb2.ExportTraceServiceResponse)
        metrics = Service(self.metrics, metrics_service_pb2.ExportMetricsServiceResponse)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        self.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.stop = lambda: server.stop(0).wait()
        return self
