"""Serve a PyTorch model with FastAPI. A request's trace holds the pipeline, its stages and the model's step.

export OTEL_SERVICE_NAME=digits OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318
uvicorn --app-dir examples serve_digits:app --workers 2
curl localhost:8000/digits/7
"""

import torch
from fastapi import FastAPI, HTTPException
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from sklearn.datasets import load_digits
from torch import nn

import otel_ml

DIGITS = load_digits()


@otel_ml.component
def preprocess(images):
    return torch.tensor(images / 16, dtype=torch.float32).flatten(1)


@otel_ml.component
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, features):
        return self.layers(features)


@otel_ml.component(buckets=[0.0001, 0.0003, 0.001, 0.01])
def postprocess(logits):
    confidence, digit = logits.softmax(1).max(1)
    return {"digit": digit.item(), "confidence": round(confidence.item(), 3)}


@otel_ml.component
def classify(number):
    with torch.no_grad():
        return postprocess(model(preprocess(DIGITS.images[[number]])))


def trained():
    torch.manual_seed(0)
    classifier, features, labels = Classifier(), preprocess(DIGITS.images), torch.tensor(DIGITS.target)
    optimizer = torch.optim.Adam(classifier.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(features), labels).backward()
        optimizer.step()
    return classifier.eval()


model = trained()  # Before `init`, where components do nothing.

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
otel_ml.init()

app = FastAPI()
FastAPIInstrumentor.instrument_app(app, exclude_spans=["send", "receive"])


@app.get("/digits/{number}")
def digit(number: int):
    try:
        return classify(number)
    except IndexError:
        raise HTTPException(404, f"there are {len(DIGITS.images)} images") from None


@app.get("/stats")
def stats():
    """Of the worker that answers."""
    return otel_ml.stats()
