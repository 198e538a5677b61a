"""Coverage-guided fuzzing of the kernel reader: `python fuzz_kernel_reader.py -max_total_time=60`.

Any text is read or refused with a DimwiseError, and what is read prints as text that reads again.
"""

import random
import re
import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent))
with atheris.instrument_imports(include=["dimwise.loops"]):
    from dimwise import DimwiseError, loops
from support.kernels import random_kernel

HEADER = "def f(n: size, s: int, g: f32, x: f32[n], k: i32[n, 2].strides(1, s), b: bool[()]):\n"
NAMES = "n s g t u i 0 1 -1 2 0.5 True inf x[i] x[n-1] k[i,0] x[k[0,1]] b[()] t[i] len(x)".split()
FORMS = [f"({{}} {op} {{}})" for op in "+ - * / // % ** << >> & | ^ < == and or".split()]
FORMS += [f"{name}({{}})" for name in "- ~ not abs int float bool f32 i64 exp floor erf".split()]
FORMS += ["({} if {} else {})", "max({}, {})", "where({}, {}, {})", "x[{}]", "({} < {} <= {})"]
LINES = ["x[{}] = {}", "k[{}, 0] += {}", "b[()] = {}", "t = {}", "u = {}", "t += {}", "assert {}"]
LINES += ["t = zeros({}, f32)", "t[{}] = {}", "if {}:", "else:", "for i in range({}):"]
LINES += ["for u in range({}, {}, -2):", "for i in range({}):  # parallel"]
SEEDS = [re.findall(r"\w+|\s+|.", random_kernel(random.Random(seed))) for seed in range(8)]


def filled(form, data, depth):
    def value():
        if depth and data.ConsumeBool():
            return filled(data.PickValueInList(FORMS), data, depth - 1)
        return data.PickValueInList(NAMES)

    return form.format(*[value() for _ in range(form.count("{}"))])


def source_from(data):
    """Raw text, a valid kernel with some tokens moved, or statements from a small grammar."""
    style = data.ConsumeIntInRange(0, 31)
    if style < 4:
        return HEADER * data.ConsumeBool() + data.ConsumeUnicode(300)
    if style == 4:
        tokens = data.PickValueInList(SEEDS).copy()
        while data.remaining_bytes():
            tokens[data.ConsumeIntInRange(0, len(tokens) - 1)] = data.PickValueInList(tokens)
        return "".join(tokens)
    text, depth = HEADER, 1
    while data.remaining_bytes():
        line = data.PickValueInList(LINES)
        text += " " * depth + filled(line, data, 3) + "\n"
        depth = depth + 1 if ":" in line else data.ConsumeIntInRange(1, depth)
    return text + " " * depth + "pass\n"


def check(raw):
    source = source_from(atheris.FuzzedDataProvider(raw))
    try:
        try:
            kernel = loops.parse(source)
        except DimwiseError:
            return
        compile(kernel.to_python(), "<printed>", "exec")
        loops.parse(kernel.to_python())
        if len(source) < 400:  # longer ones would leave the reader little time
            optimized = kernel.optimize()
            loops.parse(optimized.to_python())
            optimized.to_c("check")
    except BaseException:
        print(ascii(source).replace("\\n", "\n"), file=sys.stderr)
        raise


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=96", *sys.argv[1:]], check)
    atheris.Fuzz()
