"""Random kernels that stay in range, random transformations, and running a kernel as Python."""

import builtins

import numpy as np

NAMESPACE = {
    **vars(np),
    **{name: getattr(builtins, name) for name in ("min", "max", "abs", "bool")},
    **{"f32": np.float32, "f64": np.float64, "i32": np.int32, "i64": np.int64},
}
ARRAYS = {
    "x": ("f32", ("n", "m")),
    "y": ("f32", ("m", "n")),
    "pick": ("i64", ("n",)),
    "a": ("f32", ("n", "m")),
    "b": ("f64", ("m", "n")),
    "square": ("f32", ("n", "n")),
    "row": ("f32", ("n",)),
    "flat": ("f32", ("n * m",)),
    "joined": ("f32", ("n + m",)),
    "count": ("i32", ("n",)),
    "few": ("f32", ("3",)),
}
INPUTS = ("x", "y", "pick")
SHAPES = [("n",), ("n", "m"), ("n", "m"), ("m", "n"), ("n", "n"), ("n * m",), ("n + m",), ("3",)]
UPDATES = ["{0} += {1}", "{0} += {1}", "{0} = max({0}, {1})"]
SIZES = [(0, 2), (3, 0), (1, 1), (1, 4), (2, 3), (5, 4)]


def as_python(text, bare=False):
    """The last function of a text. With `bare` it gets no names but those it imports."""
    namespace = {} if bare else dict(NAMESPACE)
    exec(text, namespace)
    return namespace[text.rpartition("def ")[2].partition("(")[0]]


def random_arrays(n, m, seed=0):
    generator = np.random.default_rng(seed)
    arrays = []
    for dtype, shape in ARRAYS.values():
        extents = [eval(extent, {"n": n, "m": m}) for extent in shape]
        if dtype.startswith("i"):
            arrays.append(generator.integers(0, max(n, 1), extents).astype(NAMESPACE[dtype]))
        else:
            arrays.append(generator.standard_normal(extents).astype(NAMESPACE[dtype]))
    return arrays


def outcome(function, n, m):
    arrays = random_arrays(n, m)
    with np.errstate(all="ignore"):
        function(n, m, *arrays)
    # Adding 0 and replacing NaN leaves one spelling of each value.
    return [np.nan_to_num(array + 0, nan=12345).tobytes() for array in arrays]


class KernelWriter:
    def __init__(self, rng):
        self.rng = rng
        self.arrays = dict(ARRAYS)
        self.lines = []
        self.count = 0

    def index(self, extent, loops):
        """An index within the extent, or None if no loop gives one."""
        rng, by_extent = self.rng, {e: var for var, e in loops}
        options = [var for var, e in loops if e == extent]
        if extent == "3":
            options.append(str(rng.randrange(3)))
        if "n * m" in by_extent and extent in ("n", "m"):
            options.append(f"({by_extent['n * m']} {'//' if extent == 'n' else '%'} m)")
        if "n" in by_extent and "m" in by_extent and extent == "n * m":
            options.append("({n} * m + {m})".format(**by_extent))
            options.append("({m} * n + {n})".format(**by_extent))
        if extent == "n + m":
            options += [var if e == "n" else f"(n + {var})" for var, e in loops if e in ("n", "m")]
        if not options:
            return None
        i = rng.choice(options)
        if rng.random() < 0.75:
            return i
        twists = [f"{extent} - 1 - {i}", f"({i} + 1) % ({extent})", f"{i} // 2", f"max({i} - 1, 0)"]
        return rng.choice(
            [*twists, f"min({i} + 1, {extent} - 1)", f"pick[{i}]" if extent == "n" else "0"]
        )

    def element(self, names, loops):
        while True:
            name = self.rng.choice(names)
            indices = [self.index(extent, loops) for extent in self.arrays[name][1]]
            if None not in indices:
                return f"{name}[{', '.join(indices)}]"

    def condition(self, loops):
        rng, (i, _), (j, _) = self.rng, self.rng.choice(loops), self.rng.choice(loops)
        return rng.choice(
            [
                *(f"{i} < n", f"{i} >= 1", f"{i} == 2", f"2 * {i} < m", f"{i} != {j}"),
                *(f"{i} % 2 == 0", f"{i} + {j} < 3", f"3 - 2 * {i} > n - m", "n > 1"),
                f"{i} > 0 and {self.value(loops, 0)} > 0",
                f"{self.value(loops, 0)} > 0.5 or {j} < 1",
            ]
        )

    def value(self, loops, depth=2, scalars=()):
        """Always an f32."""
        rng = self.rng
        if depth == 0 or rng.random() < 0.3:
            if scalars and rng.random() < 0.5:
                return rng.choice(scalars)
            temporaries = [name for name in self.arrays if name not in ARRAYS]
            element = self.element([*self.arrays, *temporaries * 6], loops)
            return (
                element if self.arrays[element.partition("[")[0]][0] == "f32" else f"f32({element})"
            )
        a, b = (self.value(loops, depth - 1, scalars) for _ in range(2))
        var, extent = rng.choice(loops)
        options = [f"({a} + {b})", f"({a} - {b})", f"({a} * {b})", f"({a} * 0.3)", f"max({a}, {b})"]
        options += [f"({a} + {var})", f"({a} if {self.condition(loops)} else {b})"]
        if extent == "n + m":
            options += [f"(row[{var}] if {var} < n else {a})"] * 3
        if extent == "n":
            options.append(f"(row[{var} - 1] if {var} > 0 else {a})")
        return rng.choice(options)

    def emit(self, depth, text):
        self.lines.append("    " * (depth + 1) + text)

    def variable(self, loops):
        return self.rng.choice([v for v in "ijkpq" if v not in dict(loops)][:2])

    def temporary(self, loops, depth):
        rng = self.rng
        self.count += 1
        name, shape = f"t{self.count}", rng.choice(SHAPES if not loops else [("m",), ("3",)])
        dtype = rng.choice(["f32", "f32", "f64"])
        self.emit(depth, f"{name} = empty(({', '.join(shape)},), {dtype})")
        if shape == ("n + m",) and rng.random() < 0.5:
            pieces = [(["n"], "{0}"), (["m"], "n + {0}")]
        elif shape == ("n * m",) and rng.random() < 0.5:
            pieces = [(["n", "m"], rng.choice(["{0} * m + {1}", "{1} * n + {0}"]))]
        elif shape == ("n", "m") and rng.random() < 0.2:
            pieces = [(["n * m"], "{0} // m, {0} % m")]
        else:
            forms = [
                rng.choice(["{%d}"] * 4 + [e + " - 1 - {%d}"]) % k for k, e in enumerate(shape)
            ]
            pieces = [(shape, ", ".join(forms))] * rng.choice([1, 1, 1, 2])
        for extents, form in pieces:
            inner = list(loops)
            for extent in extents:
                inner.append((self.variable(inner), extent))
                self.emit(
                    depth + len(inner) - len(loops) - 1, f"for {inner[-1][0]} in range({extent}):"
                )
            index = form.format(*[var for var, _ in inner[len(loops) :]])
            self.emit(depth + len(extents), f"{name}[{index}] = {self.value(inner)}")
        self.arrays[name] = dtype, shape

    def store(self, loops, depth, scalars):
        target = self.element([name for name in self.arrays if name not in INPUTS], loops)
        if target.startswith("count"):
            value = self.rng.choice(["+= 1", f"+= i32({loops[0][0]})", "*= 3", "= 2"])
        else:
            value = f"{self.rng.choice(['=', '=', '+='])} {self.value(loops, 2, scalars)}"
        self.emit(depth, f"{target} {value}")

    def loop(self, loops, depth, extents, scalars=()):
        var, extent = self.variable(loops), extents[0]
        forms = [extent] * 8 + [f"1, {extent}", f"{extent} - 1, -1, -1", f"0, {extent}, 2"]
        forms += [f"min({extent}, 1)"] + [f"{outer} + 1" for outer, e in loops if e == extent]
        self.emit(depth, f"for {var} in range({self.rng.choice(forms)}):")
        if len(extents) > 1:
            self.loop([*loops, (var, extent)], depth + 1, extents[1:], scalars)
        else:
            self.block([*loops, (var, extent)], depth + 1, scalars)

    def block(self, loops, depth, scalars=()):
        rng, visible = self.rng, dict(self.arrays)
        for _ in range(rng.choice([1, 1, 2])):
            roll = rng.random() if depth < 3 else 1
            if roll < 0.1:
                self.emit(depth, f"if {self.condition(loops)}:")
                self.block(loops, depth + 1, scalars)
                if rng.random() < 0.5:
                    self.emit(depth, "else:")
                    self.block(loops, depth + 1, scalars)
                continue
            if roll < 0.25:
                self.count += 1
                name = f"s{self.count}"
                self.emit(depth, f"{name} = {self.value(loops, 1, scalars)}")
                if rng.random() < 0.6:
                    inner = [*loops, (self.variable(loops), "m")]
                    self.emit(depth, f"for {inner[-1][0]} in range(m):")
                    self.emit(depth + 1, rng.choice(UPDATES).format(name, self.value(inner, 1)))
                scalars = (*scalars, name)
            elif roll < 0.3:
                self.temporary(loops, depth)
            elif roll < 0.4:
                self.loop(loops, depth, [rng.choice(["m", "3"])], scalars)
            self.store(loops, depth, scalars)
        self.arrays = visible


def random_kernel(rng, name="random"):
    writer, usual = KernelWriter(rng), rng.choice(SHAPES)
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.6:
            writer.temporary([], 0)
            usual = rng.choice([usual, *[list(writer.arrays.values())[-1][1]] * 3])
        writer.loop([], 0, usual if rng.random() < 0.8 else rng.choice(SHAPES))
    params = [f"{name}: {dtype}[{', '.join(shape)}]" for name, (dtype, shape) in ARRAYS.items()]
    return "\n".join([f"def {name}(n: size, m: size, {', '.join(params)}):", *writer.lines, ""])


def random_step(rng, kernel):
    """The name and arguments of a transformation, which may well be refused."""
    loops, temporaries = kernel.loops or ["i"], kernel.temporaries or ["t"]
    position = rng.randrange(len(loops))
    loop, pair = loops[position], loops[position : position + rng.choice([2, 2, 3])]
    return rng.choice(
        [
            ("simplify",),
            ("optimize",),
            *[("inline", rng.choice(temporaries))] * 3,
            *[("shrink", rng.choice(temporaries))] * 2,
            *[("fuse", loop, other) for other in loops[position + 1 : position + 5]],
            ("distribute", loop, rng.choice([None, 1])),
            *[("reorder", rng.sample(pair, len(pair)))] * 2,
            ("split", loop, rng.choice([1, 2, 3, "n + 1"]), rng.random() < 0.5),
            ("tile", pair, [rng.randint(1, 3) for _ in pair]),
            ("flatten", pair),
            ("unroll", loop),
            ("split_at", loop, rng.choice([None, None, "n - 1", 2])),
            (rng.choice(["parallel", "vector"]), loop),
        ]
    )
