import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cudalang as cl
from support import refused, run, zeros
from support.manual import child_environment


@cl.kernel
def hand_over(flag, message, received, value, seconds):
    if cl.block_index(0) == 1:
        message[0] = 7
        cl.signal(flag.pointer(), value + 1)
    else:
        cl.wait_for_signal(flag.pointer(), value, seconds=seconds)
        received[0] = message[0]


@pytest.mark.parametrize("before", [0, 2**31 - 2, -2], ids=["small", "sign changes", "wraps"])
def test_a_later_signal_ends_a_wait_and_orders_the_data(before):
    flag, received = np.array([before], np.int32), zeros(1)
    run(
        hand_over, flag, zeros(1), received, np.int32(before + 1), 10.0, blocks=2, threads=1, cooperative=True
    )
    assert received[0] == 7


@pytest.mark.parametrize("seconds", [1e-4, float("nan")])
def test_a_signal_that_never_comes_stops_the_kernel(seconds):
    with pytest.raises(cl.CudaLangError, match="did not come in time"):
        run(hand_over, zeros(1), zeros(1), zeros(1), 1, seconds, threads=1, stream=cl.Simulator("sm_80"))


def test_a_flag_and_its_value_are_integers():
    def kernel(flags, value):
        cl.signal(flags.pointer(), value)

    with refused(cl.TypeCheckingError, "pointer to int32 or uint32", at="cl.signal"):
        run(kernel, zeros(1, cl.float32), 1)
    with refused(cl.TypeCheckingError, "value", at="cl.signal"):
        run(kernel, zeros(1), 1.5)


@pytest.mark.gpu
@pytest.mark.needs("sm_80")
def test_two_processes_all_reduce_through_symmetric_memory():
    script = Path(__file__).parents[2] / "examples/all_reduce.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script]
    environment = child_environment() | {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=280)
    assert done.stdout.count("has the sum of 2 products") == 2, done.stderr[-3000:]
