"""The peers' environments, made on first use. Each borrows what it lacks, such as torch, from this one."""

import fcntl
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".venv-peers"
REQUIREMENTS = {
    "all": ROOT / "benchmarks/peers/requirements.txt",
    "smdebug": ROOT / "requirements/smdebug.txt",
}


def python_of(name):
    folder, wanted = HOME / name, REQUIREMENTS[name].read_text()
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    HOME.mkdir(exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != wanted:
            print(f"Installing {REQUIREMENTS[name]} in {folder}", flush=True)
            venv.create(folder, clear=True, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
            (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--no-compile"]
            subprocess.run([*pip, "-r", REQUIREMENTS[name]], check=True)
            installed.write_text(wanted)
    return python
