"""A tiny tracing JIT for NumPy: one trace serves every input that passes its guards.

python examples/numpy_jit.py
"""

import numpy as np

import dimwise as dw


class Trace:
    """Straight-line NumPy code, and the symbolic sizes that it is written in."""

    def __init__(self):
        self.env = dw.ShapeEnv()
        self.lines = []

    def emit(self, code, shape):
        array = Array(self, f"v{len(self.lines)}", shape)
        self.lines.append(f"{array.name} = {code}")
        return array

    def code(self, value):
        """Python source for an array or a size."""
        if isinstance(value, Array):
            return value.name
        return dw.to_python(self.env.simplify(value), share=False).result


class Array:
    """Stands in for an array while tracing. It has a shape and no data."""

    def __init__(self, trace, name, shape):
        self.trace, self.name, self.shape = trace, name, tuple(shape)

    def _elementwise(self, sign, other):
        shape = dw.broadcast_shapes(self.shape, getattr(other, "shape", ()))
        return self.trace.emit(f"{self.name} {sign} ({self.trace.code(other)})", shape)

    def __add__(self, other):
        return self._elementwise("+", other)

    def __mul__(self, other):
        return self._elementwise("*", other)

    def __getitem__(self, rows):
        ends = (rows.start, rows.stop, rows.step)
        text = ":".join("" if end is None else self.trace.code(end) for end in ends)
        length = dw.slice_length(self.shape[0], *ends)
        return self.trace.emit(f"{self.name}[{text}]", (length, *self.shape[1:]))

    def reshape(self, *target):
        shape = dw.reshape_shape(self.shape, target)
        sizes = ", ".join(map(self.trace.code, shape))
        return self.trace.emit(f"{self.name}.reshape([{sizes}])", shape)

    def sum(self, axis):
        shape = list(self.shape)
        del shape[axis]
        return self.trace.emit(f"{self.name}.sum({axis})", shape)


class jit:
    """Traces a function of arrays, and again whenever no earlier trace admits their shapes."""

    def __init__(self, function):
        self.function = function
        self.traces = {}

    def __call__(self, *arrays):
        sizes = [size for array in arrays for size in array.shape]
        known = self.traces.setdefault(tuple(array.ndim for array in arrays), [])
        for admits, run in known:
            if admits(*sizes):
                return run(*arrays, *sizes)
        known.append(self._trace(arrays))
        return known[-1][1](*arrays, *sizes)

    def _trace(self, arrays):
        trace = Trace()
        inputs = [
            Array(trace, f"a{index}", [trace.env.size(hint=size) for size in array.shape])
            for index, array in enumerate(arrays)
        ]
        result = trace.code(self.function(*inputs))
        parameters = ", ".join([array.name for array in inputs] + list(trace.env.symbols))
        source = "\n    ".join([f"def run({parameters}):", *trace.lines, f"return {result}"])
        namespace = {}
        exec(source, namespace)
        namespace["run"].source, namespace["run"].guards = source, trace.env.guards
        return trace.env.compile_guards(), namespace["run"]


def sum_pairs(x, weights):
    """Weights the rows and adds them in pairs, dropping the last of an odd number."""
    rows, columns = x.shape
    if rows % 2 == 1:
        x = x[:-1]
    return (x * weights).reshape(rows // 2, 2, columns).sum(1)


if __name__ == "__main__":
    fast = jit(sum_pairs)
    for rows in range(2, 50):
        x, weights = np.random.rand(rows, rows + 3), np.random.rand(rows + 3)
        assert np.array_equal(fast(x, weights), sum_pairs(x, weights))
    for _, run in fast.traces[2, 1]:
        print(f"# if {' and '.join(map(str, run.guards))}\n{run.source}\n")
