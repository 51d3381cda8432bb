"""The Collector's set-up for many ranks, in the real one."""

from tests.backends import servers
from tests.recorded import python

# What the PyTorch adapter would say of a DTensor, with no need of PyTorch.
SCRIPT = """
    import numpy as np, otel_ml
    from otel_ml.tensors.shards import Shard
    from otel_ml.recording import active
    otel_ml.init()
    with otel_ml.step():
        otel_ml.save_scalar("loss", 1.0)
        for name, values in {"part": np.ones(2), "own": np.ones(2), "complex": np.ones(2) * 1j}.items():
            otel_ml.save_tensor(name, values, "weights")
        active.step.get().readings["part"].shard = Shard((4,), "0")
"""


def test_it_passes_on_everything_but_the_later_ranks_shards(tmp_path):
    with servers.stack("collector-large.yaml") as stack:
        for rank in (1, 0):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": 2,
                "OTEL_ML_RUN_ID": "large",
                "OTEL_SERVICE_NAME": "large",
            }
            python(SCRIPT, tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=stack.http, **variables)
        servers.eventually(lambda: len(stack.prometheus.query("ml_loss")) == 2)
        for metric in ("ml_tensor_weights", 'ml_reduction{ml_reduction_name="max"}'):
            servers.eventually(lambda metric=metric: len(stack.prometheus.query(metric)) >= 5)
            found = [each["metric"] for each in stack.prometheus.query(metric)]
            kept = sorted(f"{each['ml_tensor_name']} {each['ml_rank']}" for each in found)
            assert kept == ["complex 0", "complex 1", "own 0", "own 1", "part 0"]
        ranks = lambda: [{span.get("ml.rank") for span in trace} for trace in stack.jaeger.find("large")]  # noqa: E731
        servers.eventually(lambda: ranks() == [{0, 1}])
