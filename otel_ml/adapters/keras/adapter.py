from otel_ml.adapters.base import Adapter


class KerasAdapter(Adapter):
    def instrument(self) -> None:
        pass
