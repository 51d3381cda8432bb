"""Shape tensor metrics with Views: merge all gradients into one series, and single one layer out."""

import torch
from opentelemetry.sdk.metrics.view import DropAggregation, ExponentialBucketHistogramAggregation, View
from torch import nn

import otel_ml
from otel_ml import Collection

head = Collection("head", include_regex=r"^gradient/Net_head\.")
views = [
    # Without the attribute `ml.tensor.name`, all the collection's tensors fall into one histogram.
    Collection("gradients").view(name="gradients.all", attribute_keys={"ml.run.id", "ml.rank", "ml.mode"}),
    # One layer keeps a series for each tensor, here with one bucket to each doubling.
    head.view(name="gradients.head", aggregation=ExponentialBucketHistogramAggregation(max_scale=0)),
    # What is dropped is never read.
    View(instrument_name="ml.tensor.weights", aggregation=DropAggregation()),
    View(instrument_name="ml.tensor.biases", aggregation=DropAggregation()),
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(20, 50), nn.Linear(50, 2)

    def forward(self, inputs):
        return self.head(self.body(inputs).tanh())


def train():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs in torch.randn(20, 32, 20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), (inputs.sum(1) > 0).long()).backward()
        optimizer.step()


def histograms(run):
    """The exponential histograms among the run's metrics, which are what an OTLP backend would receive."""
    for request in run.otlp("metrics"):
        for metric in request["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]:
            for point in metric.get("exponentialHistogram", {}).get("dataPoints", []):
                yield metric["name"], point


with otel_ml.init(collections=[head], views=views, save_interval=10) as session:
    folder = session.out_dir
    train()

print(f"{'metric':16}{'tensor':26}{'values':>6}{'scale':>7}{'min':>9}{'max':>9}")
for name, point in histograms(otel_ml.open_run(folder)):
    attributes = {each["key"]: each["value"].get("stringValue") for each in point["attributes"]}
    tensor, scale = attributes.get("ml.tensor.name", "(merged)"), point.get("scale", 0)
    print(f"{name:16}{tensor:26}{point['count']:>6}{scale:7}{point['min']:9.4f}{point['max']:9.4f}")
