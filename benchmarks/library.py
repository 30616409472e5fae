"""Times cudalang.kernels beside torch's and the vendor's kernels, on shapes drawn from a seed.

Each call is timed alone, with a cold L2. Needs a Hopper GPU and torch.
A module's GROUPS maps a title to a function of a `Random`, which yields cases as in tile_examples.py.
"""

import argparse
import random
import statistics

import library_attention
import library_decoding
import library_generation
import library_matmul
import library_rows
import library_training
import torch
from timing import time_cold

import cudalang as cl

MODULES = (
    library_matmul,
    library_attention,
    library_rows,
    library_training,
    library_decoding,
    library_generation,
)
GROUPS = {title: group for module in MODULES for title, group in module.GROUPS.items()}


def measure(title: str, seed: int) -> str:
    """Print each case beside the fastest of its peers, and return the group's row of the summary."""
    print(f"\n| {title} | µs | Peer | µs | Ratio |\n|---|---:|---|---:|---:|")
    torch.manual_seed(seed)
    ratios, names = [], {}
    for case, ours, peers, check in GROUPS[title](random.Random(seed)):
        check()
        own, *times = time_cold([ours, *peers.values()])
        time, peer = min(zip(times, peers, strict=True))
        ratios.append(time / own)
        names[peer] = None
        print(f"| {case} | {own * 1e6:,.1f} | {peer} | {time * 1e6:,.1f} | {ratios[-1]:.3f} |", flush=True)
    figures = " | ".join(f"{summary(ratios):.2f}" for summary in (statistics.geometric_mean, min, max))
    return f"| {title} | {len(ratios)} | {' or '.join(names)} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the groups whose titles contain this")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(cl.device_properties().name)
    rows = [measure(title, options.seed) for title in GROUPS if options.only in title]
    print("\n| Function | Cases | Peer | Ratio: geometric mean | Lowest | Highest |")
    print("|---|---:|---|---:|---:|---:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
