"""Writes tile programs like attention's: products whose results pass through a softmax or a shared tile."""

from random_kernels.tiles.programs import Writer, small

_SHAPES = ((16, 16), (32, 48), (64, 16), (64, 32), (128, 16), (128, 32), (256, 16))


class ProductWriter(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.arch, self.multiplies = self.pick(self.arch, "sm_90a"), True
        self.shape = self.rows, self.columns = self.pick(*_SHAPES)
        self.threads = self.pick(128, 256) if self.rows >= 64 else self.pick(32, 64, 96)
        self.dtype, self.has_team = self.pick("float16", "bfloat16"), False
        self.dtypes[:4] = [self.dtype] * 4
        self.barrier_sides, self.written = ["before", "after"], "c"

    def statements(self, count):
        own = self.online_softmax, self.online_softmax, self.product_of_a_result, self.interleaved_weights
        for _ in range(min(count, 2)):
            self.pick(*own, lambda: super(ProductWriter, self).statements(1))()

    def any_loop(self):
        return self.in_pipelined_loop() if self.chance(0.7) else self.in_loop(f"range({self.pick(3, 'n')})")

    def new(self, kind, shape, dtype=None):
        name = self.name(kind[0])
        self.emit(f"{name} = tile.{kind}({shape}, cl.{dtype or self.dtype})")
        return name

    def loaded(self, kind, shape, dtype=None):
        name = self.new(kind, shape, dtype)
        self.load(name, shape, "ab")
        return name

    def scores(self):
        """A new fragment, often with a product's layout."""
        if self.chance(0.25):
            return self.loaded("fragment", self.shape, "float32")
        left, right = self.loaded("shared", (self.rows, 16)), self.loaded("shared", (16, self.columns))
        sums = self.new("fragment", self.shape, "float32")
        self.emit(f"tile.gemm({left}, {right}, {sums}, clear_accum=True)")
        return sums

    def online_softmax(self):
        """Scores are equal or far apart, so every weight is 0 or 1."""
        peak, total = (self.new("fragment", self.rows, "float32") for _ in range(2))
        sums = self.new("fragment", self.shape, "float32")
        for name, value in (peak, "-10**9"), (total, 0), (sums, 1):
            self.emit(f"tile.fill({name}, {value})")
        with self.any_loop():
            levels, weights = (
                f"{self.scores()}.astype(cl.int32) // 4 % 4 + {self.count()} % 2",
                self.name("w"),
            )
            options = f"scale={self.pick(150, -150, 5000)}, dtype=cl.{self.dtype}"
            operands = f"({levels}).astype(cl.float32), {peak}, {total}, {sums}"
            self.emit(f"{weights} = tile.softmax_step({operands}, {options})")
            if self.chance(0.7):
                self.emit(
                    f"tile.gemm({weights}, {self.loaded('shared', (self.columns, self.columns))}, {sums})"
                )
            else:
                self.emit(f"{sums} += {weights}")
            if self.chance(0.2):
                self.store(small(f"{total} + 0.5"), (self.rows,))
            if self.chance(0.15) and not self.is_specialized:
                self.emit(f"if {self.condition()}: continue")
                self.emit(f"{sums} += 1")
        self.emit(
            f"tile.copy({small(f'{sums} + ({total} + 0.5).astype(cl.int32)[:, None]')}, {self.writable()})"
        )

    def product_of_a_result(self):
        """Each iteration overwrites a tile that the one before has multiplied."""
        sums = self.new("fragment", self.shape, "float32")
        self.emit(f"tile.fill({sums}, 0)")
        with self.any_loop():
            scores, staged = self.scores(), self.new("shared", self.shape)
            self.emit(f"tile.copy({small(scores)}, {staged})")
            self.emit(f"tile.gemm({staged}, {self.loaded('shared', (self.columns, self.columns))}, {sums})")
            if self.chance(0.7):
                self.emit(f"tile.copy({small(sums)}, {sums})")
        self.emit(f"tile.copy({small(sums)}, {self.writable()})")

    def interleaved_weights(self):
        bits, sums = self.pick(2, 4), self.new("fragment", self.shape, "float32")
        words, depth = self.loaded("fragment", (self.rows, 4), "int32"), 128 // bits
        unpacked = (
            f"tile.unpack({words} * 123456789, {bits}, cl.{self.pick(self.dtype, 'int8')}, interleaved=True)"
        )
        right = self.loaded("shared", (depth, self.columns))
        self.emit(f"tile.gemm({unpacked}.astype(cl.{self.dtype}), {right}, {sums}, clear_accum=True)")
        self.emit(f"tile.copy({small(sums)}, {self.writable()})")

    def storing_loop(self, array=None):
        """Results go out through a tile of their own, which each warp may store by itself."""
        array = array or "c"
        with self.any_loop():
            scores, staged, index = self.scores(), self.new("shared", self.shape), self.indices[-1]
            top = self.pick(0, f"{index} * {self.rows}", f"({index} - 1) * {self.rows}", f"{index} % 2 * 8")
            self.emit(f"tile.copy({small(scores)}, {staged})")
            self.emit(
                f"tile.copy({staged}, {array}, origin=({self.plane(array)}, {top}, {self.pick(0, 16)}))"
            )
