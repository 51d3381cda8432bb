"""Start real ranks. They meet through files and talk over loopback: a TCP store would listen everywhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.recorded import ROOT

ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "MASTER_ADDR": "127.0.0.1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
# To find a free port, it would bind one on every interface. The ranks never use it.
TORCHRUN = """
import torch.distributed.elastic.rendezvous.api as rendezvous, torch.distributed.run as torchrun
rendezvous.get_free_port = lambda: 29500
torchrun.main()
"""


def launch(folder, *command, **variables):
    environment = {**os.environ, **ENVIRONMENT, **variables}
    result = subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def torchrun(folder, module, *, ranks=2, restarts=0, **variables):
    options = {
        "nproc-per-node": ranks,
        "max-restarts": restarts,
        "local-addr": "127.0.0.1",
        "rdzv-backend": "c10d",
        "rdzv-endpoint": folder / "rendezvous",
        "rdzv-conf": "store_type=file",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return launch(folder, "-c", TORCHRUN, *flags, "-m", module, **variables)


def join_group(rank=None, world_size=None):
    """In a rank. Returns its number."""
    import torch.distributed as dist

    rank = int(os.environ["RANK"]) if rank is None else rank
    store = Path(f"store-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}").absolute().as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=world_size or int(os.environ["WORLD_SIZE"]))
    return rank


def tell(name, rank, facts):
    """In a rank: what the test is to know."""
    Path(f"{name}-{rank}.json").write_text(json.dumps(facts))


def told(folder, name, rank):
    return json.loads((folder / f"{name}-{rank}.json").read_text())
