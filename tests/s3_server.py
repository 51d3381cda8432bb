"""A real S3 on loopback: SeaweedFS.

Import the fixture `s3` into a test module or a conftest. It gives the test an empty bucket, and points the
AWS variables at the server, for child processes too. One server serves all the tests of a process.
"""

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

from otel_ml.store.s3 import send_body_at_once
from tests.tools import free_ports, program

_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
_buckets = itertools.count()


class Server:
    def __init__(self):
        weed = program("seaweedfs", "weed")
        self._folder = tempfile.mkdtemp(prefix="seaweedfs-")
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        command = [
            *(weed, "server", f"-dir={self._folder}", "-s3", "-s3.port.iceberg=0"),
            # Without these it would bind the machine's outward address, and report to its makers.
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=1000"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self._log = os.path.join(self._folder, "log")
        with open(self._log, "wb") as log:
            environment = {**_CREDENTIALS, "AWS_EC2_METADATA_DISABLED": "true", "HOME": self._folder}
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=log, stderr=log
            )
        # It also listens on Unix sockets, and not all of them can be put elsewhere.
        self._sockets = [
            f"seaweedfs-{name.replace('.port', '').replace('.', '-')}-{ports[name]}.sock" for name in names
        ]
        atexit.register(self._stop, os.getpid())
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id="test",
            aws_secret_access_key="test",
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        self.client.meta.events.register("before-sign.s3", send_body_at_once)
        self._wait_until_ready()

    def _wait_until_ready(self):
        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                # Soon after its start it stalls once for 15 s, while making room for a new bucket.
                for bucket, key in itertools.product(("ready-1", "ready-2"), "abc"):
                    self.client.put_object(Bucket=bucket, Key=key, Body=b"ready")
                return
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                time.sleep(0.2)
        with open(self._log) as log:
            pytest.fail(f"SeaweedFS did not start:\n{log.read()[-3000:]}")

    def _stop(self, owner):
        if os.getpid() == owner:
            self._process.kill()
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
            for name in self._sockets:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join("/tmp", name))


@dataclass
class Bucket:
    name: str
    client: object
    port: int

    @property
    def url(self):
        return f"s3://{self.name}"

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))


_server = functools.cache(Server)


@pytest.fixture
def s3(monkeypatch):
    server = _server()
    for key in [key for key in os.environ if key.startswith("AWS_")]:
        monkeypatch.delenv(key)
    variables = {
        **_CREDENTIALS,
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    name = f"bucket-{next(_buckets)}"
    server.client.create_bucket(Bucket=name)
    return Bucket(name, server.client, server.port)
