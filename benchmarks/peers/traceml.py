"""TraceML, with its aggregator on loopback, which is counted. It has no loss or histograms.

`traceml run` is not used, since the launcher behind it listens on every interface.
"""

import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import traceml_ai

from peers import PHASES, Tool, children_cpu

LOOPBACK, RUN = "127.0.0.1", "benchmark"
PATIENCE = 60


class Peer(Tool):
    cpu_elsewhere = staticmethod(children_cpu)
    steps = 0

    def __enter__(self):
        with socket.create_server((LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        command = [Path(sys.executable).with_name("traceml"), "serve", "--mode=summary", f"--run-name={RUN}"]
        command += [f"--logs-dir={self.folder}", f"--aggregator-port={port}"]
        command += [f"--aggregator-host={LOOPBACK}", f"--aggregator-bind-host={LOOPBACK}"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self.aggregator = subprocess.Popen(command, cwd=self.folder, **quiet)
        try:
            traceml_ai.init(
                ui_mode="summary",
                logs_dir=str(self.folder),
                session_id=RUN,
                aggregator_host=LOOPBACK,
                aggregator_port=port,
                connect_timeout_sec=PATIENCE,
                on_missing_aggregator="raise",
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.aggregator.kill()
        self.aggregator.wait()

    def step(self):
        return traceml_ai.trace_step(self.model)

    def log(self, step, loss):
        self.steps += 1

    def ask(self, query):
        with closing(sqlite3.connect(self.folder / RUN / "aggregator" / "telemetry")) as database:
            return database.execute(query).fetchall()

    def flush(self):
        """It sends every two seconds, and cannot be asked to."""
        deadline = time.monotonic() + PATIENCE
        while self.ask("SELECT step FROM step_time_samples ORDER BY id DESC LIMIT 1") != [(self.steps,)]:
            assert time.monotonic() < deadline, "the last step did not reach the aggregator"
            time.sleep(0.25)

    def check(self, steps):
        rows = self.ask("SELECT events_json FROM step_time_samples")
        assert sum(all(phase in events for phase in PHASES) for (events,) in rows) == steps
