"""Send a spool that its process left behind: S3 was away at the end, or the process was killed."""

from __future__ import annotations

import os
import platform
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from otel_ml.store import attempts, layout
from otel_ml.store.disk import DiskFolder
from otel_ml.store.errors import DamagedData, RunError
from otel_ml.store.folder import open_folder
from otel_ml.store.limits import MAX_JSON_BYTES, load_json
from otel_ml.store.s3 import S3Folder
from otel_ml.store.spool import LABEL
from otel_ml.store.stored_attempt import Attempt
from otel_ml.store.uploader import fetch_earlier_records, upload


def send_spool(path: str) -> tuple[int, str]:
    """Returns the number of files and the attempt's URL. The spool goes only when all of it has arrived."""
    spool = DiskFolder(os.path.expanduser(path))
    Attempt(spool, (None, None))  # Refuses the format of a later release, which may have other files.
    label, member = _read_label(spool)
    remote = open_folder(label["claimed"] or label["url"])
    if not label["claimed"]:
        remote = attempts.claim(remote, member)
    assert isinstance(remote, S3Folder)
    steps = _steps(spool)
    files = _other_files(spool, member)
    for name in files:
        upload(spool, remote, name, spool.size(name))
    for name, index_file in steps:
        _send_step(spool, remote, name, index_file)
    if spool.exists(f"{layout.CLOSED}/{member.worker}"):
        attempts.finish(remote, member)
    shutil.rmtree(spool.path)
    return len(files) + 2 * len(steps), remote.path


def _read_label(spool: DiskFolder) -> tuple[dict[str, Any], attempts.Member]:
    try:
        label = load_json(spool.read(LABEL, MAX_JSON_BYTES))
        member = attempts.Member(**{**label["member"], "token": label["member"]["token"].encode()})
        layout.encode_worker(member.worker)
        if not (label["claimed"] or label["url"]).startswith("s3://"):
            raise DamagedData("its destination is not on S3")
        in_use = not spool.exists(f"{layout.CLOSED}/{member.worker}") and _is_running(label)
    except (FileNotFoundError, NotADirectoryError):
        raise RunError(f"{spool.path} is no spool: those are the folders otel-ml-spool-* in TMPDIR") from None
    except (DamagedData, LookupError, TypeError, AttributeError, ValueError) as error:
        raise RunError(f"{spool.path}/{LABEL} is damaged: {error!r}") from None
    if in_use:
        raise RunError(f"{spool.path} is still being written, by process {label['pid']}")
    return label, member


def _is_running(label: dict[str, Any]) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(label["pid"])
        alive = process.status() != psutil.STATUS_ZOMBIE and process.create_time() < label["time"] + 1
        return bool(alive and label["host"] == platform.node())
    return False


def _steps(spool: DiskFolder) -> list[tuple[str, str]]:
    """Each event file with its index, in step order. One with no index was never whole."""
    matches = filter(None, map(layout.INDEX_FILE.fullmatch, sorted(spool.files(layout.INDEX, depth=2))))
    pairs = ((layout.event_file(int(m[1]), m[2]), f"{layout.INDEX}/{m[0]}") for m in matches)
    return [pair for pair in pairs if spool.exists(pair[0])]


def _other_files(spool: DiskFolder, member: attempts.Member) -> list[str]:
    """Not those that say whose attempt it is, which S3 has its own of."""
    root = Path(spool.path)
    found = (each for top in (layout.WORKERS, "profiles") for each in sorted((root / top).rglob("*")))
    names = [each.relative_to(root).as_posix() for each in found if each.is_file() and each.suffix != ".tmp"]
    return [*filter(spool.exists, (layout.collections_file(member.worker), layout.RUN_ID)), *names]


def _send_step(spool: DiskFolder, remote: S3Folder, name: str, index_file: str) -> None:
    earlier = fetch_earlier_records(spool, remote, name, index_file)
    if earlier is None or earlier.index_json != spool.read(index_file, MAX_JSON_BYTES):
        if earlier is not None:
            earlier.put_before(spool, name, index_file)
        upload(spool, remote, name, spool.size(name))
        upload(spool, remote, index_file, spool.size(index_file))
    spool.remove(index_file)  # So that a second try goes on from here.
