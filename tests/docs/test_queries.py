"""The manual's queries get answers from a real Prometheus."""

from functools import partial

from tests.backends import servers
from tests.docs.pages import page
from tests.recorded import python

PROGRAM = """
import otel_ml

for number in otel_ml.steps(range(30)):
    with otel_ml.component("stage"):
        otel_ml.save_scalar("loss", 1 / (1 + number))
        otel_ml.save_scalar("batch_size", 8)
        otel_ml.save_tensor("gradient/weight", [0.1, 0.2], collection="gradients")
"""


def test_each_query_has_an_answer(tmp_path):
    with servers.prometheus(tmp_path) as prometheus:
        endpoint = f"{prometheus.endpoint}/v1/metrics"
        python(PROGRAM, tmp_path, OTEL_ML_ENABLED="true", OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=endpoint)
        for query in page("backends").column("Query"):
            assert servers.eventually(partial(prometheus.query, query)), query
        assert not prometheus.query("ml_nothing_total")
