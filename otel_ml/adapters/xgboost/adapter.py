from otel_ml.adapters.base import Adapter


class XGBoostAdapter(Adapter):
    def instrument(self) -> None:
        pass
