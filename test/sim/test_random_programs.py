"""Compares the race checker with plain vector clocks, on random programs that one kernel interprets."""

import numpy as np
import pytest

import cudalang as cl
from support import run, zeros

THREADS, CELLS, STEPS = 96, 6, 40
READ, WRITE, ADD, BLOCK, WARP, PAIR_OF_WARPS, MBARRIER, FLAG = range(8)


@cl.kernel
def interpret(kinds, operands, flags, out):
    t, cells = cl.thread_index(0), cl.shared_array(CELLS, cl.int32)
    barriers = cl.shared_array(STEPS, cl.mbarrier)
    if t < STEPS:
        cl.mbarrier_initialize(barriers.pointer(t), max(flags[1, t], 1))
    if t < CELLS:
        cells[t] = -1
    cl.syncthreads()
    for step in range(STEPS):
        kind, operand = kinds[step], operands[step, t]
        if operand == -2:
            continue
        if kind == READ:
            out[t] += cells[operand]
        elif kind == WRITE:
            cells[operand] = (step * THREADS + t) << 16
        elif kind == ADD:
            cl.atomic_add(cells.pointer(operand), 1, memory_order="RELAXED")
        elif kind == BLOCK:
            cl.barrier_sync_block()
        elif kind == WARP:
            cl.syncwarp(cl.uint32(operand))
        elif kind == PAIR_OF_WARPS:
            cl.barrier_sync_block(64, 1 + operand)
        elif kind == MBARRIER:
            if operand == 0:
                cl.mbarrier_arrive(barriers.pointer(step))
            else:
                cl.mbarrier_wait_parity(barriers.pointer(step), 0)
        elif operand == 0:
            cl.atomic_add(flags.pointer((0, step)), 1, memory_order="RELEASE")
        else:
            while flags.pointer((0, step)).atomic_load() < flags[1, step]:
                pass


class Program:
    def __init__(self, random):
        self.random = random
        self.kinds, self.flags = np.zeros(STEPS, np.int32), zeros((2, STEPS))
        self.operands = np.full((STEPS, THREADS), -2, np.int32)
        self.clocks = np.full((THREADS, THREADS), -1)  # the last step of each thread that each one knows
        self.accesses = []

    def conflicts(self, kind, thread, cell):
        return [
            (other_kind, other)
            for other_kind, other, other_cell, step in self.accesses
            if other_cell == cell and other != thread and self.clocks[thread, other] < step
            if kind == WRITE or kind != other_kind
        ]

    def access(self, step, racy):
        """Adds accesses without conflicts; or if `racy`, tries for one with a single conflict."""
        kind = self.kinds[step] = self.random.choice((READ, READ, WRITE, WRITE, ADD))
        for thread in self.random.permutation(THREADS)[
            : THREADS if racy else self.random.choice((3, 12, 40))
        ]:
            cell = self.random.integers(CELLS)
            if len(self.conflicts(kind, thread, cell)) == racy and self.is_plain(kind, cell):
                self.operands[step, thread] = cell
                self.accesses.append((kind, thread, cell, step))
                if racy:
                    return True
        return False

    def is_plain(self, kind, cell):
        """Atomics order each other in a way that depends on the schedule, so each cell gets just one."""
        return kind != ADD or not any(access[0] == ADD and access[2] == cell for access in self.accesses)

    def synchronize(self, step):
        kind = self.kinds[step] = self.random.choice((BLOCK, *[WARP, PAIR_OF_WARPS, MBARRIER, FLAG] * 4))
        threads, which = np.arange(THREADS), self.random.integers(3)
        np.fill_diagonal(self.clocks, step)
        if kind in (MBARRIER, FLAG):
            unit = self.random.choice((1, 32))
            roles = self.random.choice((0, 1, -2), THREADS // unit).repeat(unit)
            roles[:] = roles if (roles == 0).any() else -2
            senders, receivers = roles == 0, roles == 1
            self.operands[step], self.flags[1, step] = roles, senders.sum()
        else:
            mask = np.int32(self.random.choice((-1, 0xFFFF, 0x55555555, -256)))
            senders = receivers = {
                BLOCK: threads >= 0,
                WARP: (threads // 32 == which) & (mask >> threads % 32 & 1 == 1),
                PAIR_OF_WARPS: threads // 32 != which,
            }[kind]
            self.operands[step, senders] = mask if kind == WARP else which
        self.clocks[receivers] = np.maximum(self.clocks[receivers], self.clocks[senders].max(0, initial=-1))


@pytest.mark.parametrize("seed", [None, 1])
def test_reports_agree_with_vector_clocks(seed):
    random, races = np.random.default_rng(seed or 0), 0
    for trial in range(18):
        program, has_race = Program(random), False
        for step in range(STEPS):
            if random.random() < 0.5:
                program.synchronize(step)
            else:
                has_race |= program.access(step, racy=trial % 3 > 0 and step > 10 and not has_race)
        try:
            arrays = program.kinds, program.operands, program.flags, zeros(THREADS)
            run(interpret, *arrays, threads=THREADS, stream=cl.Simulator(seed=seed and trial))
        except cl.RaceError as error:
            assert has_race, f"trial {trial}: {error}"
            races += 1
        else:
            assert not has_race, f"trial {trial}"
    assert races >= 8
