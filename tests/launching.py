"""Two ranks under torchrun that meet in files, as torch's TCP store would listen everywhere."""

import sys
import textwrap

JOINED = """
import json, os, torch
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group(
    "gloo", f"file://{os.getcwd()}/ranks-{os.getppid()}", rank=RANK, world_size=RANKS
)
"""
ENV = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "OMP_NUM_THREADS": "1",
}


TRAINERS_IMPORTS = "import accelerate, lightning, transformers; transformers.Trainer"
# Forked ranks would otherwise draw the same numbers, which real ones do not.
RESEEDED = "import numpy, torch; numpy.random.seed(); torch.seed()"


def on_two_ranks(python, folder, source, *args, ranks=2, imports=None, **options):
    """torchrun runs the `imports` once and forks its ranks, which then run no exit handlers."""
    meeting = folder / f"agents-{len(list(folder.glob('*')))}"
    launcher, source = [sys.executable, "-m", "torch.distributed.run"], textwrap.dedent(source)
    if imports:
        start = f"{imports}; import torch.distributed.run; torch.distributed.run.main()"
        launcher = [sys.executable, "-c", start, "--start-method=fork", "--run-path"]
        source = f"{RESEEDED}\n{source}"
    launcher += [f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher += [f"--rdzv-endpoint={meeting}"]
    return python(JOINED + source, *args, launcher=launcher, env=ENV, **options)
