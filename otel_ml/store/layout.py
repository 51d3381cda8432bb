"""What each file of a run folder is called. Names are relative to the attempt's folder, and use `/`."""

from __future__ import annotations

import re

# Of everything in an attempt's folder, which the manifest states. It rises only for a change that an older
# reader would misread: that one passes over the files, keys, kinds and flags that it does not know.
VERSION = 1

DEFAULT_PARENT = "otel-ml-runs"  # Of the runs that were given no folder, in the working directory.
ATTEMPTS = "attempts"
COLLECTIONS = "collections/000000000"
INDEX = "index"
END_MARKER = "training_job_end.ts"
SMDEBUG_CLAIM = "claim.smd"

MANIFEST = "otel/run.json"
RUN_ID = "otel/run_id"  # Overrides the manifest's, which other processes rely on not to change.
JOINED = "otel/joined"
CLOSED = "otel/closed"
WORKERS = "otel/workers"

STREAM_SUFFIXES = {"steps": "bin", "summaries": "bin", "notes": "bin", "spans": "jsonl", "metrics": "jsonl"}

# A name that starts with a dot is another program's, as `._NAME` is in an archive from macOS.
COLLECTIONS_FILE = re.compile(r"([^.].*)_collections\.json")
INDEX_FILE = re.compile(r"[0-9]{9}/([0-9]{12})_([^/]+)\.json")
SEGMENT_FILE = re.compile(r"([^/]+)/([a-z]+)-([0-9]{1,20})\.(bin|jsonl)")

PLAIN_WORKER = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_GUEST = re.compile(r"(worker_[0-9]+)-.+")
_MAX_PATH, _MAX_PART = 512, 255


def attempt_folder(number: int) -> str:
    return "" if number == 1 else f"{ATTEMPTS}/{number}"


def collections_file(worker: str) -> str:
    return f"{COLLECTIONS}/{worker}_collections.json"


def event_file(step: int, worker: str) -> str:
    return f"events/{step:012}/{step:012}_{worker}.tfevents"


def index_file(step: int, worker: str) -> str:
    return f"{INDEX}/{step // 1000:09}/{step:012}_{worker}.json"


def hyperparameters_file(worker: str) -> str:
    return f"{WORKERS}/{worker}/hyperparameters.json"


def undecided_file(worker: str) -> str:
    return f"{WORKERS}/{worker}/undecided.bin"


def segment_file(worker: str, stream: str, number: int) -> str:
    return f"{WORKERS}/{worker}/{stream}-{number:06}.{STREAM_SUFFIXES[stream]}"


def encode_worker(worker: str) -> str:
    """A worker's name as file names spell it."""
    spelled = worker.replace("/", "_").replace(":", "-") if worker.startswith("/") else worker
    if not PLAIN_WORKER.fullmatch(spelled):
        raise ValueError(f"a worker's name is up to 128 letters, digits, '_', '.' and '-', not {worker!r}")
    return spelled


def decode_worker(spelled: str) -> str:
    """Give a TensorFlow device name its `/` and `:` back."""
    return spelled.replace("_", "/").replace("-", ":") if spelled.startswith("_") else spelled


def host_of(worker: str) -> str | None:
    """The rank whose child process `worker` is, or None if it is a rank itself."""
    match = _GUEST.fullmatch(worker)
    return match[1] if match else None


def worker_order(worker: str) -> tuple[bool, int, str]:
    """Sorts `worker_2` before `worker_10`, and ranks before their children."""
    return host_of(worker) is not None, len(worker), worker


def check_name(name: str) -> None:
    """Refuse a name that could lead out of its folder."""
    parts = name.split("/")
    too_long = len(name) > _MAX_PATH or any(len(part.encode(errors="replace")) > _MAX_PART for part in parts)
    if too_long or ".." in parts or "" in parts or "\\" in name or not name.isprintable():
        raise PermissionError(f"{name!r:.300} is not a file within the run folder")
