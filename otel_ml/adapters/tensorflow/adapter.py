from otel_ml.adapters.base import Adapter


class TensorFlowAdapter(Adapter):
    def instrument(self) -> None:
        pass
