"""The same faults in an unchanged PyTorch program, whose steps nobody marks."""

import signal

import pytest

from tests.faults.programs import Program, eventually

PROGRAM = """
import hashlib, os, shutil, signal, sys, time, torch
from torch import nn

def fault(place):
    if os.environ.get("PLACE") == place and step == 40:
        exec(os.environ["FAULT"])

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 60
    def __getitem__(self, index):
        global step
        step = index
        fault("data")
        return torch.randn(4)

class Net(nn.Sequential):
    def forward(self, batch):
        fault("forward")
        return super().forward(batch)

torch.manual_seed(0)
model = Net(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
for batch in torch.utils.data.DataLoader(Data()):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    fault("other")
    optimizer.step()
state = [each.tolist() for each in (*model.parameters(), torch.get_rng_state())]
print("result", hashlib.sha256(repr(state).encode()).hexdigest())
"""
ON = {"OTEL_ML_ENABLED": "true", "OTEL_ML_OUT_DIR": "run"}


def test_results_are_bit_identical_on_a_bad_day(start, receiver):
    receiver.answering.clear()
    fault = "signal.signal(15, lambda *_: None); signal.raise_signal(15); "
    fault += "shutil.rmtree('run', True); time.sleep(1.5)"
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint, "OTEL_ML_STALL_TIMEOUT": 0.3, **ON}
    bad = start(PROGRAM, PLACE="data", FAULT=fault, **variables).finish()
    assert bad.result == start(PROGRAM).finish().result and len(bad.warnings) <= 5


@pytest.mark.parametrize(
    ("place", "fault", "cause"),
    [("forward", "torch.empty(2**55)", "memory"), ("other", "1 / 0", "exception")],
)
def test_a_failure_is_placed(start, place, fault, cause):
    program = start(PROGRAM, PLACE=place, FAULT=fault, **ON).finish(1)
    (note,) = program.notes("failure")
    assert (note.mode, note.step, note.data["phase"], note.data["cause"]) == ("train", 40, place, cause)
    assert program.recorded.run.step_table().flags.tolist() == [0] * 40 + [1]
    assert set(range(20, 41)) <= set(program.recorded.traced())


def test_a_loader_that_hangs_until_the_job_is_killed(start):
    program = start(PROGRAM, PLACE="data", FAULT="time.sleep(1000)", OTEL_ML_STALL_TIMEOUT=0.5, **ON)
    note = eventually(lambda: [each for each in program.notes("stall") if each.step == 40])[0]
    program.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    assert note.data["phase"] == "data" and any("__getitem__" in frame for frame in note.data["stack"])
    assert program.recorded.counts == {"train": 40}


def test_the_rank_that_hangs_is_told_from_the_one_that_waits(tmp_path):
    join = """
place = {"world_size": 2, "rank": int(os.environ["RANK"])}
torch.distributed.init_process_group("gloo", init_method="file://" + os.path.abspath("group"), **place)
model = nn.parallel.DistributedDataParallel(model)
optimizer ="""
    code = PROGRAM.replace("\noptimizer =", join).replace(
        'fault("other")\n    optimizer.step()', 'optimizer.step()\n    fault("other")'
    )
    variables = {
        "WORLD_SIZE": 2,
        "OTEL_ML_RUN_ID": "job",
        "OTEL_ML_STALL_TIMEOUT": 0.5,
        "GLOO_SOCKET_IFNAME": "lo",
        **ON,
    }
    with (
        Program(tmp_path, code, RANK=0, **variables) as waiter,
        Program(tmp_path, code, RANK=1, PLACE="other", FAULT="time.sleep(1000)", **variables) as culprit,
    ):

        def last(worker):
            notes = [
                note for note in waiter.notes("stall") if note.step >= 40 and note.data["waiting"] is worker
            ]
            return notes and notes[-1]

        eventually(lambda: last(False) and (last(True) or last(None)))
        assert "rank 1 is stalled" in eventually(lambda: culprit.stderr)
    assert waiter.notes("stall", "worker_1")[-1].data["waiting"] is False
    assert waiter.notes("stall", "worker_0")[-1].data["waiting"] is not False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_forward_pass_that_a_signal_cuts_short_is_no_prediction(start, number):
    fault = f"signal.raise_signal({int(number)})"
    program = start(PROGRAM, PLACE="forward", FAULT=fault, **ON).finish(-number)
    assert program.recorded.counts == {"train": 40} and program.notes("failure")[0].step == 40
