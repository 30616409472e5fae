"""One step of a Llama's greedy decoding, as a kernel for each phase or as one kernel for them all.

A step reads every weight once, so the memory must never rest. In each block one warp streams weights into a
ring. It never waits for a phase to end, since weights do not change. The other warps do the arithmetic.
"""

import math
from dataclasses import dataclass

import cudalang as cl
from cudalang import pipeline

WARPS = 8  # that compute
THREADS = 32 * WARPS
ROWS, COLUMNS = 8, 4 * THREADS  # of a tile of weights
SPLITS = 4  # blocks that share the keys of one head
LOWEST = -1e38


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    dim: int
    eps: float


@dataclass(frozen=True)
class Model:
    """The matrices are (layers, groups of rows, tiles in a group, ROWS × COLUMNS). Vectors are padded."""

    shape: cl.Constant[Shape]
    embedding: cl.Array
    qkv: cl.Array  # the two rows that rope turns together are neighbours
    output: cl.Array
    gate_up: cl.Array  # their rows alternate
    down: cl.Array
    head: cl.Array
    gains: cl.Array  # of the norms, in order
    turns: cl.Array  # (positions, dim / 2, 2): rope's cosines and sines
    # What a step writes.
    cache: cl.Array  # (layers, 2, key heads, positions, dim)
    x: cl.Array
    q: cl.Array
    attended: cl.Array  # (heads, SPLITS, dim + 4): a sum of values, then its peak and its total weight
    hidden: cl.Array
    logits: cl.Array
    best: cl.Array  # for each position: the highest logit, above the complement of its token
    arrivals: cl.Array  # for each position: how many times a block has finished a phase


@dataclass(frozen=True)
class Phase:
    """What a phase's threads know."""

    model: Model
    position: int
    layer: int
    number: int  # of the phases before it in this kernel
    scratch: cl.Array  # shared
    team: pipeline.Role

    def wait(self):
        """Wait until every block has finished the phase before."""
        if self.number == 0 and cl.current_target().major >= 9:
            cl.grid_dependency_control_wait()
        if cl.thread_index(0) == 0 and self.number > 0:
            while self.model.arrivals.pointer(self.position).atomic_load() < self.number * cl.block_count(0):
                pass
        self.team.sync()

    def arrive(self):
        self.team.sync()
        if cl.thread_index(0) == 0:
            cl.atomic_add(self.model.arrivals.pointer(self.position), 1, memory_order="RELEASE")


def own_columns(length):
    """The first of this thread's four columns in each tile."""
    return [first + 4 * cl.thread_index(0) for first in range(0, length, COLUMNS)]


def load_four(vector, length):
    return [vector.pointer(column).load(count=4, alignment=16) for column in own_columns(length)]


def added(vectors):
    return sum(vectors[1:], vectors[0])


def weighted(vectors, weights):
    return added([each.astype(cl.float32) * weight for each, weight in zip(vectors, weights, strict=True)])


def embed(phase):
    model = phase.model
    phase.wait()
    token = cl.int32(~model.best[phase.position])
    first = cl.block_index(0) * THREADS + cl.thread_index(0)
    for at in range(first, model.shape.width, cl.block_count(0) * THREADS):
        model.x[at] = model.embedding[token, at]


# A product gets its vector from one function. Another, which whole warps call, gets each row's sum.


def normalized(phase, norm):
    """The sums are divided by the root mean square afterwards, which saves a barrier."""
    shape = phase.model.shape
    gains = load_four(phase.model.gains[norm], shape.width)
    phase.wait()
    x = load_four(phase.model.x, shape.width)
    squares = cl.warp_reduce(added([each * each for each in x]).reduce("add"))
    if cl.lane_index() == 0:
        phase.scratch[THREADS * WARPS + cl.warp_index()] = squares

    def scale():
        total = phase.scratch.pointer(THREADS * WARPS).load(count=WARPS, alignment=16).reduce("add")
        return cl.rsqrt(total / shape.width + shape.eps)

    return [each * gain for each, gain in zip(x, gains, strict=True)], scale


def merged_attention(phase):
    shape = phase.model.shape
    phase.wait()

    def merged(head, column):
        parts = [phase.model.attended[min(head, shape.heads - 1), at] for at in range(SPLITS)]
        sums = [part.pointer(column).load(count=4, alignment=16) for part in parts]
        tails = [part.pointer(shape.dim).load(count=4, alignment=16) for part in parts]
        peak = max([tail[0] for tail in tails])
        shares = [cl.exp2(tail[0] - peak) for tail in tails]
        return weighted(sums, shares) * (1 / weighted(tails, shares)[1])

    return [merged(*divmod(at, shape.dim)) for at in own_columns(shape.heads * shape.dim)], lambda: 1.0


def activations(phase):
    phase.wait()
    return load_four(phase.model.hidden, phase.model.shape.hidden), lambda: 1.0


def turn_and_cache(phase, row, value):
    model, shape = phase.model, phase.model.shape
    (head, column), partner = divmod(row, shape.dim), cl.shfl_xor_sync(value, 1)
    cos, sin = model.turns.pointer((phase.position, column // 2)).load(count=2, alignment=8)
    turned = value * cos + (partner if column % 2 else -partner) * sin
    kind, key_head = divmod(head - shape.heads, shape.key_heads)
    if head < shape.heads:
        model.q[row] = turned * (shape.dim**-0.5 * math.log2(math.e))
    elif kind < 2:
        place = phase.layer, kind, key_head, phase.position, column
        model.cache[place] = cl.bfloat16(value if kind else turned)


def add_to_x(phase, row, value):
    if row < phase.model.shape.width:
        cl.atomic_add(phase.model.x.pointer(row), value, memory_order="RELAXED")  # which waits for no load


def swiglu(phase, row, gate):
    up = cl.shfl_xor_sync(gate, 1)
    if row % 2 == 0 and row // 2 < phase.model.shape.hidden:
        phase.model.hidden[row // 2] = gate / (1 + cl.exp(-gate)) * up


def choose_token(phase, row, logit):
    model, bits, key = phase.model, cl.bitcast(logit, cl.int32), cl.int64(-(2**63))
    if row < model.shape.vocabulary:
        model.logits[row] = logit
        ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # an int that sorts as the logit does
        key = cl.int64(ordered) << 32 | cl.int64(cl.uint32(~row))
    key = cl.warp_reduce(key, "max")
    if cl.lane_index() == 0:
        cl.atomic_max(model.best.pointer(phase.position + 1), key, memory_order="RELAXED")


@dataclass(frozen=True)
class Product:
    matrix: str
    read: object
    finish: object

    def tiles(self, model, layer):
        return getattr(model, self.matrix)[0 if self.matrix == "head" else layer]


def multiply(product, phase, ring, stages, state):
    """Blocks take groups of rows in turn. Each thread has four columns of all the rows of a tile."""
    vector, scale = product.read(phase)
    groups, blocks, thread = len(product.tiles(phase.model, 0)), cl.block_count(0), cl.thread_index(0)
    batch = THREADS // ROWS * blocks  # groups that give each thread a row to finish
    for first in range(cl.block_index(0), groups, batch):
        for rank in cl.range(cl.cdiv(min(groups - first, batch), blocks), unroll=1):
            sums = cl.Vector.fill(0.0, ROWS)
            for x in vector:
                tile = stages.pointer((ring.wait(state).index, 4 * thread))
                rows = [(tile + at * COLUMNS).load(count=4, alignment=8) for at in range(ROWS)]
                for at in cl.static_iter(range(4)):
                    sums = cl.fma(cl.Vector(*[row[at] for row in rows]).astype(cl.float32), x[at], sums)
                ring.release(state)
                state = state.advance()
            total = sum_over_warp(sums)
            if thread % 4 == 0:
                phase.scratch[(rank * ROWS + thread % 32 // 4) * WARPS + thread // 32] = total
        phase.team.sync()
        group = first + thread // ROWS * blocks
        sums = phase.scratch.pointer(thread * WARPS).load(count=WARPS, alignment=16, mask=group < groups)
        product.finish(phase, group * ROWS + thread % ROWS, sums.reduce("add") * scale())
        phase.team.sync()
    return state


def sum_over_warp(values):
    """Lanes 4i to 4i + 3 get the sum of element i. Each exchange halves what a lane has left to add."""
    for distance in (16, 8, 4):
        low, high = values[: len(values) // 2], values[len(values) // 2 :]
        is_high = cl.lane_index() & distance != 0
        values = cl.where(is_high, high, low) + cl.shfl_xor_sync(cl.where(is_high, low, high), distance)
    return cl.warp_reduce(values[0], width=4)


def load_rows(matrix, rows, column, end):
    return [matrix.pointer((row, column)).load(count=8, alignment=16, mask=row < end) for row in rows]


def attend(phase):
    """A block takes a part of one head's keys, and a crew of its lanes every so many of those."""
    model, shape, thread = phase.model, phase.model.shape, cl.thread_index(0)
    lanes, span = shape.dim // 8, cl.cdiv(phase.position + 1, SPLITS)
    crews, (crew, column) = THREADS // lanes, divmod(8 * thread, shape.dim)
    results = cl.Array.from_parts(phase.scratch.pointer(), (crews, shape.dim + 4))

    def part(index):
        head, split = divmod(index, SPLITS)
        cache = model.cache[phase.layer, :, head // (shape.heads // shape.key_heads)]
        return head, split, cache, split * span, min((split + 1) * span, phase.position + 1)

    _, _, cache, start, end = part(cl.block_index(0) % (shape.heads * SPLITS))
    for at in range(start * shape.dim + 32 * thread, end * shape.dim, 32 * THREADS):
        for kind in (0, 1):
            cl.prefetch(cache.pointer(kind) + at, level="L2")
    phase.wait()
    for index in range(cl.block_index(0), shape.heads * SPLITS, cl.block_count(0)):
        head, split, cache, start, end = part(index)
        q = model.q.pointer(head * shape.dim + column).load(count=8, alignment=16)
        sums, peak, total = cl.Vector.fill(0.0, 8), cl.float32(LOWEST), cl.float32(0)
        for first in range(start, end, 4 * crews):
            keys = [first + crew + at * crews for at in range(4)]
            k, v = (load_rows(cache[kind], keys, column, end) for kind in (0, 1))
            scores = cl.warp_reduce(cl.Vector(*[(q * each).reduce("add") for each in k]), width=lanes)
            scores = cl.where(cl.Vector(*keys) < end, scores, -math.inf)
            higher = max(peak, scores.reduce("max"))
            weights, shrink, peak = cl.exp2(scores - higher), cl.exp2(peak - higher), higher
            sums, total = sums * shrink + weighted(v, weights), total * shrink + weights.reduce("add")
        results.pointer((crew, column)).store(sums, alignment=16)
        if column == 0:
            results[crew, shape.dim], results[crew, shape.dim + 1] = peak, total
        phase.team.sync()
        for at in range(thread, shape.dim + 2, THREADS):
            peaks = cl.Vector(*[results[each, shape.dim] for each in range(crews)])
            values, peak = cl.Vector(*[results[each, at] for each in range(crews)]), peaks.reduce("max")
            merged = (values * cl.exp2(peaks - peak)).reduce("add")
            model.attended[head, split, at] = peak if at == shape.dim else merged
        phase.team.sync()


LAYER = (
    Product("qkv", lambda phase: normalized(phase, 2 * phase.layer), turn_and_cache),
    attend,
    Product("output", merged_attention, add_to_x),
    Product("gate_up", lambda phase: normalized(phase, 2 * phase.layer + 1), swiglu),
    Product("down", activations, add_to_x),
)
HEAD = Product("head", lambda phase: normalized(phase, len(phase.model.gains) - 1), choose_token)


@cl.kernel(thread_count=THREADS + 32, min_blocks_per_sm=1)
def run_phases(model, position, layers, plan: cl.Constant[tuple], depth: cl.Constant[int]):
    """`plan` has the phases before the layers, those of each layer, and those after them."""
    has_tma = cl.current_target().major >= 9
    stages = cl.shared_array((depth, ROWS * COLUMNS), cl.bfloat16, alignment=128)
    scratch = cl.shared_array(THREADS * (WARPS + 2), cl.float32, alignment=16)
    source = pipeline.Tma(stages[0]) if has_tma else pipeline.CpAsync(32)
    ring = pipeline.create(depth, source, pipeline.Warps(WARPS))
    team, loader = pipeline.warp_roles(WARPS, 1)
    if has_tma:
        cl.grid_dependency_control_launch_dependents()

    def load(work, layer, number, state):
        if isinstance(work, Product):
            tiles = work.tiles(model, layer)
            for group in range(cl.block_index(0), len(tiles), cl.block_count(0)):
                for at in cl.range(tiles.shape[1], unroll=1):
                    copy_tile(stages, tiles.pointer((group, at)), ring, ring.acquire(state))
                    state = state.advance()
        return state

    def compute(work, layer, number, state):
        phase = Phase(model, position, layer, number, scratch, team)
        if isinstance(work, Product):
            state = multiply(work, phase, ring, stages, state)
        else:
            work(phase)
        if sum(map(len, plan)) > 1:
            phase.arrive()
        return state

    def walk(visit):
        state, number = ring.start(), 0
        for phases, span in zip(plan, ((0, 1), layers, (0, 1)), strict=True):
            for layer in cl.range(*span, unroll=1):
                for work in cl.static_iter(phases):
                    state, number = visit(work, layer, number, state), number + 1

    if team.active:
        walk(compute)
    elif not has_tma:
        walk(load)
        cl.copy_async_commit_group()
        cl.copy_async_wait_group(0)
    elif loader.elect():
        walk(load)


def copy_tile(stages, source, ring, stage):
    target = stages.pointer(stage.index)
    if cl.current_target().major >= 9:
        once = cl.create_fractional_cache_policy("L2_EVICT_FIRST")
        cl.copy_async_bulk_global_to_shared(
            target, source, 2 * ROWS * COLUMNS, stage.barrier, l2_cache_hint=once
        )
    else:
        for at in range(8 * cl.lane_index(), ROWS * COLUMNS, 8 * 32):
            cl.copy_async_global_to_shared(target + at, source + at, 16, cache_global=True)
        ring.commit(stage)


def ring_depth(blocks_together, stream):
    """As many stages as fit beside the scratch."""
    room = cl.device_properties(stream).max_shared_memory_per_multiprocessor // blocks_together - 12 * 1024
    return room // (2 * ROWS * COLUMNS)


@cl.host_entry
def step_in_many_kernels(model, position, stream):
    """Two kernels fit together, so each loads its first weights while the one before is still running."""
    blocks = cl.device_properties(stream).multiprocessor_count
    is_early = cl.get_compute_capability(stream) >= (9, 0)

    def launch(work, layer):
        arguments = model, position, (layer, layer + 1), ((), (work,), ()), ring_depth(2, stream)
        cl.launch(stream, blocks, None, run_phases, arguments, programmatic_dependent_launch=is_early)

    launch(embed, 0)
    for layer in range(len(model.qkv)):
        for work in cl.static_iter(LAYER):
            launch(work, layer)
    launch(HEAD, 0)


@cl.host_entry
def step_in_one_kernel(model, position, stream):
    """A counter takes the place of the launches. It is cooperative, so that all blocks run at once."""
    arguments = model, position, (0, len(model.qkv)), ((embed,), LAYER, (HEAD,)), ring_depth(1, stream)
    blocks = cl.device_properties(stream).multiprocessor_count
    cl.launch(stream, blocks, None, run_phases, arguments, cooperative=True)
