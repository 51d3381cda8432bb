"""A PyTorch model behind Werkzeug's server, which is Flask's: a new thread for each request."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import torch
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.adapters.programs.marks import component, marked

torch.manual_seed(0)
logging.getLogger("werkzeug").setLevel(logging.ERROR)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)).eval()


@component
def parse(text):
    return torch.tensor([json.loads(text)])


@component
def classify(text):
    batch = parse(text)
    if batch[0, 0] % 2:  # Many services forget `no_grad`.
        return model(batch).argmax().item()
    with torch.no_grad():
        return model(batch).argmax().item()


@Request.application
def app(request):
    return Response(json.dumps(classify(request.get_data())))


def ask(number):
    time.sleep(0.02)
    return json.load(
        urlopen(f"http://127.0.0.1:{server.port}", json.dumps([number, 1.0, -number, 2.0]).encode())
    )


server = make_server("127.0.0.1", 0, app, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
with ThreadPoolExecutor(4) as clients:
    answers = list(clients.map(ask, range(40)))
server.shutdown()

calls = {"classify": 40, "parse": 40} if marked else {}
print(json.dumps({"steps": {"predict": 40}, "calls": calls, "result": answers}))
