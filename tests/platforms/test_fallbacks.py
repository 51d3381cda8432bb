"""Whole programs, on interpreters that lack what Windows and macOS lack. See `stripping.py`."""

import os
import shutil
import signal
import site
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from otel_ml.store import components
from otel_ml.store.notes import FAILURE
from tests.recorded import Recorded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it strips a Linux interpreter")

# Neither UTF-8 files nor UTF-8 output are the default on Windows.
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

BY_HAND = """
    import sys, time
    import numpy as np
    import otel_ml

    for step in otel_ml.steps(range(300)):
        with otel_ml.phase("vorw\\xe4rts"):
            otel_ml.save_scalar("loss", 1 / (step + 1))
        otel_ml.save_tensor("gewicht:\\u03b8", np.full(5, step, "float32"), "weights")
        if step == 250 and sys.argv[1:]:
            print("waiting", flush=True)
            time.sleep(600)
"""
WORKERS = """
    import multiprocessing
    import otel_ml

    @otel_ml.component
    def predict():
        pass

    def serve(calls):
        for _ in range(calls):
            predict()

    if __name__ == "__main__":
        serve(5)
        workers = [multiprocessing.Process(target=serve, args=(calls,)) for calls in (10, 20)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
"""
RANKS = """
    import os, subprocess, sys
    import otel_ml

    if "RANK" in os.environ:
        for step in otel_ml.steps(range(5)):
            otel_ml.save_scalar("loss", float(os.environ["RANK"]))
    else:
        places = (os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2))
        ranks = [subprocess.Popen([sys.executable, __file__], env=place) for place in places]
        sys.exit(max(rank.wait() for rank in ranks))
"""
TORCH = """
    import torch

    if __name__ == "__main__":
        data = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for features, targets in torch.utils.data.DataLoader(data, batch_size=2, num_workers=1):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(features), targets).backward()
            optimizer.step()
"""


class Interpreter:
    """An environment that strips itself before it reads the `.pth` files of the one that runs the tests."""

    def __init__(self, folder, system):
        self.folder, self._python = folder, folder / "env" / "bin" / "python"
        venv.create(folder / "env", symlinks=True)
        (packages,) = folder.glob("env/lib/*/site-packages")
        shutil.copy(Path(__file__).with_name("stripping.py"), packages)
        strip = f"import sys; 'stripping' in sys.modules or __import__('stripping').{system}()"
        add = (f"import site; site.addsitedir({each!r})" for each in site.getsitepackages())
        (packages / "start.pth").write_text("\n".join((strip, *add)))

    def start(self, *arguments, script="", **variables):
        (self.folder / "train.py").write_text(textwrap.dedent(script))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "ascii"}
        environment = os.environ | ASCII | variables
        command = [self._python, *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **options)

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=300)
        assert process.returncode == status and "Traceback" not in err, err
        return out + err

    def record(self, script, **variables):
        variables = {"OTEL_ML_ENABLED": "true", "OTEL_ML_OUT_DIR": "run", **variables}
        self.run("train.py", script=script, **variables)
        return Recorded(self.folder / "run")


@pytest.fixture
def interpreter(tmp_path, system):
    return Interpreter(tmp_path, system)


both = pytest.mark.parametrize("system", ["windows", "macos"])
every = pytest.mark.parametrize("system", ["windows", "macos", "forkserver"])


@both
def test_a_run_is_recorded_sent_and_read_by_every_command(interpreter, receiver, system):
    facilities = "import os; print(hasattr(os, 'fork'), hasattr(os, 'sched_getaffinity'))"
    assert interpreter.run("-c", facilities).split() == [str(system == "macos"), "False"]

    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint}
    launch = ("run", "--out", "run", "--collections", "weights", "--save-interval", "100", "train.py")
    interpreter.run("-m", "otel_ml", *launch, script=BY_HAND, **endpoint)
    recorded = Recorded(interpreter.folder / "run")
    assert recorded.run.finished and recorded.values("loss") == [1 / n for n in range(1, 301)]
    assert recorded.run.tensor("gewicht:θ").value(200).tolist() == [200] * 5
    assert receiver.spans and receiver.points("ml.tensor.weights")

    assert "vorw" in interpreter.run("-m", "otel_ml", "show", "run")
    for command in (
        *("check run", "compare run run", "report run --out page.html", "replay run", "doctor"),
        *(f"export run --to {form} --out {form}" for form in ("csv", "tensorboard", "perfetto")),
    ):
        assert interpreter.run("-m", "otel_ml", *command.split(), **endpoint)
    assert "vorwärts" in (interpreter.folder / "page.html").read_text(encoding="utf-8")


@every
def test_workers_that_start_in_the_systems_own_way_join_the_run(interpreter):
    run = interpreter.record(WORKERS).run
    assert run.attempts() == [1] and run.finished
    assert [row.count for row in components.read(run)] == [35]


@both
def test_ranks_find_one_attempt(interpreter):
    run = interpreter.record(RANKS).run
    assert run.attempts() == [1] and run.finished
    assert [run.scalars("loss", worker=f"worker_{n}")[1].tolist() for n in (0, 1)] == [[0] * 5, [1] * 5]


@pytest.mark.parametrize("system", ["macos", "forkserver"])  # A build of torch for Linux needs `fork`.
def test_pytorch_with_a_loaders_worker(interpreter):
    recorded = interpreter.record(TORCH)
    assert recorded.counts == {"train": 20} and recorded.run.attempts() == [1]
    assert recorded.run.workers() == ["worker_0"] and recorded.run.tensor_names(collection="gradients")


@pytest.mark.parametrize(
    ("system", "number", "error"),
    [("windows", signal.SIGINT, "KeyboardInterrupt"), ("macos", signal.SIGTERM, "SIGTERM")],
)
def test_a_signal_to_the_launchers_group_leaves_the_whole_record(interpreter, number, error):
    with interpreter.start("-m", "otel_ml", "run", "--out", "run", "train.py", "wait", script=BY_HAND) as job:
        assert job.stdout.readline() == "waiting\n"
        os.killpg(job.pid, number)
        assert job.wait(120) != 0
        recorded = Recorded(interpreter.folder / "run")
        assert recorded.counts == {"train": 251}
        assert [note.data["error"] for note in recorded.run.notes(FAILURE)] == [error]
