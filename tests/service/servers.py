"""A real web server on loopback, and a crowd that calls it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import requests

from tests.backends.servers import eventually
from tests.recorded import ROOT
from tests.tools import free_ports


class Server:
    def __init__(self, port, log):
        self.url, self._log = f"http://127.0.0.1:{port}", log

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def load(self, paths):
        """The statuses. Each request has a connection of its own, so that any worker may take it."""
        with ThreadPoolExecutor(8) as pool:
            return [response.status_code for response in pool.map(self.get, paths)]


@contextmanager
def serving(arguments, folder, workers, **variables):
    """Python with these arguments, the last of which gets a port. SIGTERM ends it, as a scheduler would."""
    (port,) = free_ports(1)
    server = Server(port, folder / "server.log")
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "examples", folder)))
    environment = {**os.environ, "PYTHONPATH": paths, **{key: str(value) for key, value in variables.items()}}
    with open(folder / "server.log", "w") as log:
        command = [sys.executable, *arguments[:-1], arguments[-1].format(port)]
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def ready():
        assert process.poll() is None, server.log
        with suppress(requests.ConnectionError):
            return server.log.count("startup complete") >= workers and server.get("/docs").ok

    try:
        eventually(ready, 240)
        yield server
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        process.terminate()
        try:
            process.wait(60)
        finally:
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    assert "Traceback" not in server.log, server.log


def uvicorn(app, workers):
    # On a busy machine, a worker that is still importing would be taken for dead.
    options = f"--workers {workers} --timeout-worker-healthcheck 240 --no-access-log --host 127.0.0.1"
    return ["-m", "uvicorn", app, *options.split(), "--port={}"]
