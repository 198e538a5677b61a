"""Random kernels over integers near 2**31 and 2**63, whose indices may well be out of range."""

import numpy as np

from support.kernels import as_python

HEADER = (
    "def {name}(n: size, k: int, w: i64[n], v: i32[n], f: f64[n], x: i64[7], g: i32[n, 3], "
    "big: i64[n], small: i32[n], real: f64[n], bins: i64[7]):"
)
EDGES = [2**power + step for power in (31, 32, 53, 62, 63) for step in (-7, -2, -1, 0, 1, 5)]
CONSTANTS = [*EDGES, 2**64, 2**64 - 59, 1_000_003, 6364136223846793005]
REALS = [-0.5, 2.5, -7.9, 2.0**31, -(2.0**31) - 0.5, 2.0**53, 2.0**63, -(2.0**63), 1e30, 1e300]
REALS += [np.nan, np.inf]


class IntegerKernelWriter:
    def __init__(self, rng):
        self.rng = rng
        self.names = ["i", "n", "k"]
        self.lines = []

    def constant(self):
        rng = self.rng
        number = rng.choice(CONSTANTS) if rng.random() < 0.3 else rng.randint(1, 16)
        return f"(-{number})" if rng.random() < 0.15 else str(number)

    def integer(self, depth):
        """A Python integer."""
        rng = self.rng
        if depth == 0 or rng.random() < 0.15:
            loaded = [f"int({rng.choice('wwwvvf')}[i])", self.constant()]
            return rng.choice([*self.names, *self.names[3:] * 3, *loaded])
        a = self.integer(depth - 1)
        b = self.constant() if rng.random() < 0.5 else self.integer(depth - 1)
        forms = [f"({a} {op} {b})" for op in "+ + - - * * // // % % % & | ^".split()]
        amount = rng.choice(["1", "31", "32", "63", "64", "i", f"({b} % 70)"])
        forms += [f"({a} << {amount})", f"({a} >> {amount})", f"({a} ** {rng.randint(2, 3)})"]
        forms += [f"min({a}, {b})", f"max({a}, {b})", f"abs({a})", f"(-{a})", f"(~{a})"]
        choice = rng.randrange(len(forms) + 4) - len(forms)
        if choice < 0:
            return forms[choice]
        return (
            f"({a} if {self.condition(depth - 1)} else {b})"
            if choice < 2
            else f"int({self.load(depth - 1)})"
        )

    def condition(self, depth):
        rng = self.rng
        other = rng.choice([self.integer(depth)] * 5 + ["w[i]", "v[i]", "f[i]", "float(f[i])"])
        sides = [self.integer(depth), other][:: rng.choice([1, -1])]
        test = f" {rng.choice(['<', '<=', '>', '==', '!='])} ".join(sides)
        return (
            test
            if rng.random() < 0.8
            else f"({test} {rng.choice(['and', 'or'])} {self.load(0)} > 0)"
        )

    def index(self, extent, depth):
        a = self.integer(depth)
        return self.rng.choice(
            [f"{a} % {extent}"] * 6
            + [f"{a} % (2 * {extent}) // 2", f"min(max({a}, 0), {extent} - 1)", f"{a} + i - i"]
            + [f"({a} % {extent} + i) % {extent}", f"{a} % 14 // 2 * 5 % {extent}"]
        )

    def load(self, depth):
        """A NumPy integer."""
        if self.rng.random() < 0.7:
            return f"x[{self.index(7, depth)}]"
        return f"g[{self.index('n', depth)}, {self.index(3, 0)}]"

    def statement(self):
        rng, a, b = self.rng, self.integer(self.rng.randint(1, 3)), self.integer(1)
        name, op, pick, leaf = f"h{len(self.lines)}", rng.choice("+-*"), rng.choice, self.integer(0)
        either = pick([f"min(int({b}), v[i])", f"(int({b}) if i % 2 else v[i])"])
        step = pick(["1", f"int(j < {self.constant()})", f"1 if j <= {leaf} else 2"])
        update = pick([f"mixed {op} v[i]", f"mixed {op} {b}", "min(mixed, v[i])"])
        choices = [
            f"big[i] = {a}",
            f"big[i] += {a} % {pick(EDGES[:-3])}",
            f"small[i] = {pick([a, f'{a} % 1000', 'w[i]', 'f[i]', 'i32(w[i])'])}",
            f"big[i] = {pick('wv')}[i] {pick('+ - * // % & ^'.split())} {b}",
            f"big[i] = {either} {op} {leaf}",
            f"real[i] = {pick([a, f'{a} / (2 * {b} + 1)', f'f32({a})', f'f[i] * {b}'])}",
            f"big[i] = {self.load(2)}",
            f"bins[{self.index(7, 2)}] += 1",
            f"if 0 <= {b} < 7: bins[{b}] += 1",
            f"big[i] = x[{b}] if 0 <= {b} < 7 else {self.load(1)}",
            f"if {self.condition(2)}: bins[0] += 1",
            f"{name} = {b}\nfor j in range({name} - 1, {name} + {pick('023')}):\n"
            f"    bins[j % 7] += {step}",
            f"total = total {op} {b}",
            f"total = (total * {self.constant()} + {b}) % {pick(EDGES)}",
            f"mixed = {pick([update, 'mixed * 31 + v[i]'])}",
        ]
        self.lines += pick(choices).splitlines()


def random_integer_kernel(rng, name="random"):
    writer = IntegerKernelWriter(rng)
    for variable in "hq"[: rng.randint(0, 2)]:
        source = f"int({rng.choice('wwv')}[i])" if rng.random() < 0.8 else writer.integer(2)
        writer.lines.append(f"{variable} = {source}")
        writer.names.append(variable)
    for _ in range(rng.choice([1, 1, 2, 3])):
        writer.statement()
    lines = [
        f"total = {rng.choice([0, 1, 2**62])}",
        f"mixed = {rng.choice([0, 1, 2**31 - 1, 2**31])}",
    ]
    lines += ["for i in range(n):", *["    " + line for line in writer.lines]]
    lines += ["bins[5] += total % 1009", "bins[6] += mixed * 2"]
    return "\n    ".join([HEADER.format(name=name), *lines]) + "\n"


def random_arguments(rng):
    n, wildness = rng.choice([0, 1, 1, 1, 2, 3, 3, 19]), rng.choice([0, 0.3, 1])

    def integers(count, bits):
        edges = [
            e for edge in EDGES for e in (edge, -edge) if -(2 ** (bits - 1)) <= e < 2 ** (bits - 1)
        ]
        numbers = [
            rng.choice(edges) if rng.random() < wildness else rng.randint(-2, 9)
            for _ in range(count)
        ]
        return np.array(numbers, f"i{bits // 8}")

    reals = [rng.choice(REALS) if rng.random() < wildness else rng.uniform(-2, 9) for _ in range(n)]
    inputs = [integers(n, 64), integers(n, 32), np.array(reals, "f8"), integers(7, 64)]
    outputs = [np.zeros(n, "i8"), np.zeros(n, "i4"), np.zeros(n), np.zeros(7, "i8")]
    return [n, int(integers(1, 64)[0]), *inputs, integers(3 * n, 32).reshape(n, 3), *outputs]


class _Unwrapped(np.ndarray):
    """An array in which, as in a kernel, a computed index does not count from the end."""

    @staticmethod
    def _checked(indices):
        if min(indices if isinstance(indices, tuple) else [indices]) < 0:
            raise IndexError(indices)
        return indices

    def __getitem__(self, indices):
        return super().__getitem__(self._checked(indices))

    def __setitem__(self, indices, value):
        super().__setitem__(self._checked(indices), value)


def outputs_of(function, arguments, view=np.ndarray):
    arrays = [array.copy().view(view) for array in arguments[2:]]
    with np.errstate(all="ignore"):
        function(*arguments[:2], *arrays)
    return repr([array.tolist() for array in arrays])


def python_outputs(source, arguments):
    """None where Python raises."""
    try:
        return outputs_of(as_python(source), arguments, _Unwrapped)
    except ArithmeticError, ValueError, IndexError:
        return None
