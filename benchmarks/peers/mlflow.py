"""MLflow on its default local store, SQLite, with telemetry off: one call a step. It has no histograms."""

import os

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_LOGGING_LEVEL="ERROR")

import mlflow

from peers import PHASES, Logger


class Peer(Logger):
    def __enter__(self):
        mlflow.set_tracking_uri(f"sqlite:///{self.folder}/mlflow.db")
        self.run_id = mlflow.start_run().info.run_id
        return self

    def __exit__(self, *error):
        mlflow.end_run()

    def log(self, step, loss):
        mlflow.log_metrics(self.scalars(loss), step)

    def check(self, steps):
        history = mlflow.MlflowClient().get_metric_history
        assert all(len(history(self.run_id, name)) == steps for name in ("loss", *PHASES))
