from otel_ml.adapters.base import Adapter


class TransformersAdapter(Adapter):
    def instrument(self) -> None:
        pass
