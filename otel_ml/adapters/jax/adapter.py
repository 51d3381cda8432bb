"""JAX has no loop to watch: its steps are marked by hand."""

from otel_ml.adapters.base import BaseAdapter
from otel_ml.recording.run import Run
from otel_ml.tensors import jax_arrays


class JaxAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        run.is_traced = jax_arrays.is_compiling

    def instrument(self) -> None:
        """There is nothing to patch."""
