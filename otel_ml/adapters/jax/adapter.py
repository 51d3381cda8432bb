"""JAX has no loop to watch. Its steps are marked by hand, and its adapter brings only the profiler."""

from otel_ml.adapters.base import Adapter


class JaxAdapter(Adapter):
    def instrument(self) -> None:
        """There is nothing to patch."""
