from otel_ml.adapters.base import Adapter


class LightningAdapter(Adapter):
    def instrument(self) -> None:
        pass
