"""The Llama example trains, with the losses of plain torch, alone and under torchrun."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.manual import child_environment

SCRIPT = Path(__file__).parents[1] / "examples/llama/train.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("parallel", [None, "ddp", "fsdp"])
def test_the_loss_falls_as_torchs_does(parallel):
    command = [*TORCHRUN, SCRIPT, "--parallel", parallel, "--steps", "2"] if parallel else [SCRIPT]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, env=child_environment())
    assert done.returncode == 0, done.stderr[-3000:]
    ranks = [re.findall(r"([\d.]+) \(torch", each) for each in done.stdout.split("losses:")[1:]]
    assert len(ranks) == 1 + bool(parallel) and all(float(each[-1]) < float(each[0]) for each in ranks)
