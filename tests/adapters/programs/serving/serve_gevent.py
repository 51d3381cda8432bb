"""gevent patches the standard library, and one thread serves a PyTorch model to many greenlets."""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import json
from urllib.request import urlopen

import gevent
import torch
from gevent.pool import Pool
from gevent.pywsgi import WSGIServer

from tests.adapters.programs.marks import component, marked

torch.manual_seed(0)
model = torch.nn.Linear(1, 1).eval()


@component
def look_up(key):
    gevent.sleep(0.01)
    return torch.tensor([[float(key)]])


@component
def score(key):
    features = look_up(key)
    with torch.no_grad():
        return model(features).item()


def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps(score(environ["QUERY_STRING"])).encode()]


server = WSGIServer(("127.0.0.1", 0), app, log=None)
server.start()
answers = Pool(5).map(
    lambda key: json.load(urlopen(f"http://127.0.0.1:{server.server_port}/?{key}")), range(30)
)
server.stop()
calls = {"score": 30, "look_up": 30} if marked else {}
print(json.dumps({"steps": {"predict": 30}, "calls": calls, "result": answers}))
