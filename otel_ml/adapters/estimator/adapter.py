from otel_ml.adapters.base import Adapter


class EstimatorAdapter(Adapter):
    def instrument(self) -> None:
        pass
