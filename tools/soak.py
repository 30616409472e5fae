"""Launches the kernel library and the tile examples many times on a GPU, looking for hangs and races.

Each function gets random shapes. Every launch must give the same bits as the first of its shape, while fills
of random sizes disturb the cache. To add a function, write a function in soak_cases that draws a
`Case`, and list it in `SUBJECTS`.
"""

import argparse
import itertools
import math
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from random import Random
from typing import Any, NamedTuple

import torch
from soak_cases import Case, attention_options, decoding, library, products, rows, tiles

import cudalang as cl

ROUND = 18  # launches that run before their results are compared
ROUNDS_IN_REPORT = 10  # to the watchdog
POISON = -1  # all ones, which is a NaN of every float type


class Subject(NamedTuple):
    draw: Callable[[Random], Case]
    share: float  # of all launches
    shapes: int  # each may need a compilation


def device() -> torch.device:
    return torch.device("cpu" if isinstance(cl.default_stream(), cl.Simulator) else "cuda")


SUBJECTS = {
    "attention, causal, long": Subject(library.long_causal_attention, 0.1, 1),
    "attention, causal, dim 64": Subject(partial(library.attention, dims=(64,), causal=True), 0.95, 30),
    "attention": Subject(library.attention, 0.1, 8),
    "attention, with options": Subject(attention_options.with_options, 0.02, 3),
    "packed_attention": Subject(partial(attention_options.with_options, is_packed=True), 0.02, 3),
    "attention, gradients": Subject(attention_options.gradients, 0.03, 4),
    "attention, plain gradients": Subject(attention_options.plain_gradients, 0.04, 8),
    "attention, few queries": Subject(decoding.few_queries, 0.03, 6),
    "paged_attention": Subject(decoding.paged, 0.03, 6),
    "a token, in one kernel": Subject(partial(decoding.llama_step, kernels="one"), 0.02, 2),
    "a token, in many kernels": Subject(partial(decoding.llama_step, kernels="many"), 0.01, 1),
    "matmul, few rows": Subject(partial(products.split, most=(500, 9000, 9000)), 0.05, 10),
    "matmul, long K": Subject(partial(products.split, most=(300, 300, 65_536)), 0.03, 5),
    "matmul": Subject(products.matmul, 0.08, 8),
    "matmul, batched": Subject(products.batched, 0.03, 5),
    "matmul, fp8": Subject(partial(products.matmul, dtypes=(products.FP8,)), 0.05, 5),
    "linear": Subject(products.linear, 0.02, 2),
    "linear, gradient of the bias": Subject(products.bias_gradient, 0.01, 2),
    "scaled_matmul": Subject(products.scaled, 0.04, 4),
    "scaled_matmul, gradients": Subject(products.scaled_gradients, 0.01, 2),
    "grouped_matmul": Subject(products.grouped, 0.05, 6),
    "grouped_matmul, gradients": Subject(products.grouped_gradients, 0.03, 3),
    **{name: Subject(*subject) for name, subject in rows.SUBJECTS.items()},
    **{name: Subject(draw, 0.12 / len(tiles.CASES), 2) for name, draw in tiles.CASES.items()},
}


@cl.kernel(thread_count=256)
def compare_and_poison(results: Any, expected: Any, differs: Any) -> None:
    """The poison shows up any element that the next launch fails to write."""
    launch, first = cl.block_index(1), cl.block_index(0) * 256 + cl.thread_index(0)
    for at in range(first, len(expected), cl.block_count(0) * 256):
        if results[launch, at] != expected[at]:
            differs[launch] = 1
        results[launch, at] = POISON


def as_graph(run: Callable[[], None]) -> Callable[[], None]:
    if device().type == "cpu":
        return run
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def count_differences(case: Case, rounds: int, random: Random, report: Callable[[], None]) -> int:
    """How many launches differ from the first. The host waits for the GPU only before each report."""
    length = math.prod(case.shape)
    words = 16 * cl.cdiv(length * case.dtype.itemsize, 128)  # so that each result starts on a cache line
    results = torch.full((ROUND, words), POISON, dtype=torch.int64, device=device())
    outs = [each.view(case.dtype)[:length].view(case.shape) for each in results]
    differs, total = results.new_zeros(ROUND), results.new_zeros(())
    scratch = results.new_empty(64 << 20, dtype=torch.uint8)
    case.launch(outs[0])
    expected, blocks = results[0].clone(), (min(cl.cdiv(words, 256), 1024), ROUND)
    results[0] = POISON

    def run_round() -> None:
        for turn, out in enumerate(outs):
            if turn % 3 == 0:
                scratch[: len(scratch) >> random.choice([0, 0, 0, 0, 3, 10])].fill_(turn)
            case.launch(out)
        cl.launch(None, blocks, None, compare_and_poison, (results, expected, differs.zero_()))
        total.add_(differs.sum())

    run_round()
    # Both ways have their own timing. From a graph, launches follow closely however slow the host is.
    ways = itertools.cycle([as_graph(run_round), run_round])
    for done in range(1, rounds, ROUNDS_IN_REPORT):
        run = next(ways)
        for _ in range(min(ROUNDS_IN_REPORT, rounds - done)):
            run()
        total.item()  # waits
        report()
    return int(total)


def work(subjects: Mapping[str, Subject], seed: int, launches: int, watchdog: Connection) -> None:
    """Sends the name of the running case at every step, and exits with 1 if any launch differs."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    print(
        f"{cl.device_properties().name}, seed {seed}\n{'':28}shapes  launches  differing  seconds", flush=True
    )
    totals: Counter[str] = Counter()
    for name, subject in subjects.items():
        share = subject.share / sum(each.share for each in subjects.values())
        rounds = math.ceil(launches * share / subject.shapes / ROUND)
        count, differing, start = rounds * ROUND, 0, time.monotonic()
        random = Random(f"{seed} {name}")
        torch.manual_seed(random.getrandbits(32))
        for _ in range(subject.shapes):
            with device():
                case = subject.draw(random)
            report = partial(watchdog.send, f"{name}: {case.description}")
            report()
            if found := count_differences(case, rounds, Random(seed), report):
                print(f"{found:,} of {count:,} launches differ in {name}: {case.description}", flush=True)
            differing += found
        count, seconds = count * subject.shapes, time.monotonic() - start
        print(f"{name:28}{subject.shapes:6}{count:10,}{differing:11,}{seconds:9.1f}", flush=True)
        totals.update(launches=count, differing=differing)
    print(f"{totals['differing']:,} of {totals['launches']:,} launches differ", flush=True)
    sys.exit(totals["differing"] > 0)


def soak(subjects: Mapping[str, Subject], seed: int, launches: int, patience: float) -> bool:
    """Whether all went well. The work has its own process, since only ending that frees a hung GPU."""
    context = multiprocessing.get_context("fork")
    reports, sender = context.Pipe(duplex=False)
    worker, running = context.Process(target=work, args=(subjects, seed, launches, sender)), "the start"
    worker.start()
    sender.close()
    try:
        while reports.poll(patience):
            running = reports.recv()
        print(f"HANG: no progress for {patience:g} s in {running}", flush=True)
    except EOFError:
        worker.join()
    finally:
        worker.kill()
        worker.join()
    return worker.exitcode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--launches", type=int, default=200_000, help="in all (default: %(default)s)")
    parser.add_argument("--only", default="", metavar="TEXT", help="the subjects whose names contain this")
    parser.add_argument(
        "--patience", type=float, default=30, help="seconds without progress that mean a hang"
    )
    arguments = parser.parse_args()
    chosen = {name: subject for name, subject in SUBJECTS.items() if arguments.only in name}
    if not chosen:
        parser.error(f"the subjects are: {'; '.join(SUBJECTS)}")
    sys.exit(not soak(chosen, arguments.seed, arguments.launches, arguments.patience))
