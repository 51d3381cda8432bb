import json
from pathlib import Path

from otel_ml_exporters import CollectionMetricExporter, CollectionSpanExporter
from tests.cli.test_export import span
from tests.exporters.points import gauge, metrics_data
from tests.s3_server import s3  # noqa: F401


def test_what_the_exporters_upload_is_shown_and_exported(cli, s3):  # noqa: F811
    url, train = f"s3://{s3.name}/runs/first", {"ml.mode": "train"}
    spans, metrics = CollectionSpanExporter(url), CollectionMetricExporter(f"{url}/")
    spans.export([span("train step", 0, 10)])
    metrics.export(metrics_data(gauge("ml.step.number", 0, train), gauge("ml.loss", 0.25, train)))
    spans.shutdown()
    metrics.shutdown()

    shown = json.loads(cli("show", url, "--json").out)
    assert (shown["finished"], shown["modes"]["train"]["steps"]) == (True, 1)
    assert "0.250" in cli("show", url).out
    assert cli("export", url, "--to", "perfetto").status == 0
    events = json.loads(Path("first-trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events if event["ph"] == "X"] == [10_000, 10_000]
