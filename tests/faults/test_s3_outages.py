"""S3 that is away, a spool that is left behind, and a bucket that reaches the folder's size."""

# ruff: noqa: F811

import re
import signal

import numpy as np
import pytest

import otel_ml
from otel_ml.cli import main
from tests.faults.programs import STEPS, eventually, result_when_off, training
from tests.faults.test_folder import FLUSH, SERVICE
from tests.s3_server import s3  # noqa: F401
from tests.store.test_s3 import relay, spools  # noqa: F401

pytestmark = pytest.mark.usefixtures("spools")


def script(bucket, more="", **parts):
    return training(f"'{bucket.url}/run', collections='weights', save_interval=100{more}", **parts)


def arrived(bucket):
    return "steps-" in " ".join(bucket.keys()) and otel_ml.open_run(f"{bucket.url}/run")


def assert_whole(bucket, steps=STEPS):
    run = otel_ml.open_run(f"{bucket.url}/run")
    assert run.attempts() == [1] and run.scalars("loss")[0].tolist() == list(range(steps))
    assert run.tensor("weights").steps() == list(range(0, steps, 100))
    assert all(np.any(value) for value in run.tensor("weights").values().values())
    return run


def test_away_for_a_while(start, s3, relay, spools):
    program = start(script(s3, loading="if step == 250: pause('half')", end="pause('trained')")).until("half")
    eventually(lambda: arrived(s3))
    relay.state = "down"
    program.go_on()
    eventually(lambda: program.until("trained") and relay.refusals)
    relay.state = "up"
    program.go_on()
    assert program.finish().result == result_when_off() and len(program.warnings) <= 1
    assert assert_whole(s3).finished and not list(spools.iterdir())


@pytest.mark.parametrize("claimed", [False, True])
def test_a_spool_that_was_left_is_sent_by_the_command_that_the_warning_gives(
    start, s3, relay, spools, claimed
):
    relay.state = "up" if claimed else "down"
    late = "if step == 201: pause('half'); otel_ml.save_tensor('late', [1.0], 'weights')"
    program = start(script(s3, ", upload_timeout=0.3", loading=late)).until("half")
    if claimed:
        eventually(lambda: arrived(s3) and len(arrived(s3).steps()) == 3)
    relay.state = "down"
    program.go_on()
    command = re.search(r"send it with: otel-ml (.*)\)", program.finish().stderr)[1].split()
    assert main(command) == 2 and list(spools.iterdir())
    relay.state = "up"
    assert main(command) == 0 and not list(spools.iterdir())
    assert assert_whole(s3).finished


def test_a_spool_is_sent_after_sigkill_but_not_while_it_is_in_use(start, s3, relay, spools, capsys):
    relay.state = "down"
    program = start(script(s3, loading=f"if step == 250: {FLUSH}; pause('half')")).until("half")
    (spool,) = spools.iterdir()
    assert main(["replay", "--upload", str(spool)]) == 2
    assert "still being written" in capsys.readouterr().err
    program.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    relay.state = "up"
    assert main(["replay", "--upload", str(spool)]) == 0
    assert not assert_whole(s3, 250).finished


def test_a_folder_that_is_no_spool_is_left_alone(record, capsys):
    with record() as recorded, otel_ml.step():
        pass
    assert main(["replay", "--upload", str(recorded.folder)]) == 2
    assert "is no spool" in capsys.readouterr().err
    (recorded.folder / "otel/upload.json").write_text('{"member": 3}')
    assert main(["replay", "--upload", str(recorded.folder)]) == 2
    assert "damaged" in capsys.readouterr().err and recorded.counts == {"train": 1}


def test_sigterm_uploads_the_last_steps(start, s3):
    start(script(s3, loading="if step == 250: pause('half')")).until("half").signal(signal.SIGTERM).finish(
        -15
    )
    assert next(assert_whole(s3, 250).notes("failure")).data["phase"] == "data"


def test_a_bucket_stays_within_the_size(start, s3):
    # The spool too must stay within it, so the service gives the uploader time.
    code = SERVICE.format(folder=f"{s3.url}/run", workers=1).replace(
        "\notel_ml.init", PACED + "\notel_ml.init"
    )
    program = start(code.replace("get_collections()", "get_collections(); keep_pace()")).finish()
    objects = s3.client.list_objects_v2(Bucket=s3.name)["Contents"]
    assert 150_000 < sum(each["Size"] for each in objects) <= 400_000
    assert "oldest spans and metrics are deleted" in program.stderr
    assert list(otel_ml.open_run(f"{s3.url}/run").notes("dropped"))[-1].data["pruned"] > 0


PACED = """
import glob, time
from otel_ml.store import uploader
uploader.INTERVAL = 0.02
def keep_pace():
    while len(glob.glob(os.environ["TMPDIR"] + "/*/otel/workers/*/spans-*")) > 10:
        time.sleep(0.02)
"""


def test_a_spool_of_a_later_release_is_left_alone(tmp_path, capsys):
    (tmp_path / "otel").mkdir()
    (tmp_path / "otel/run.json").write_text('{"version": 2}')
    assert main(["replay", "--upload", str(tmp_path)]) == 2
    assert "upgrade otel-ml" in capsys.readouterr().err and (tmp_path / "otel/run.json").exists()
