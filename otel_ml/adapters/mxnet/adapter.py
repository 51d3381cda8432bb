from otel_ml.adapters.base import Adapter


class MXNetAdapter(Adapter):
    def instrument(self) -> None:
        pass
