"""A pickled scikit-learn pipeline behind the standard library's threading server."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import urlopen

from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.adapters.programs.marks import component, marked

x, y = load_iris(return_X_y=True)
model = pickle.loads(pickle.dumps(make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)))


@component
def classify(body):
    return model.predict([json.loads(body)]).tolist()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            answer = classify(self.rfile.read(int(self.headers["Content-Length"])))
        except ValueError:
            self.send_error(400)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


def ask(row):
    try:
        return json.load(urlopen(f"http://127.0.0.1:{server.server_port}", json.dumps(row).encode()))
    except HTTPError as error:
        return error.code


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
with ThreadPoolExecutor(4) as clients:
    answers = list(clients.map(ask, [*x[::3].tolist(), [1.0], [2.0]]))
server.shutdown()

calls = {"Pipeline": 52, "StandardScaler": 52, "LogisticRegression": 50} | (
    {"classify": 52} if marked else {}
)
print(json.dumps({"steps": {}, "calls": calls, "result": answers}))
