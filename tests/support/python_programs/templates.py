"""The source text of the random programs.

A template is Python with `$name` holes, which `generator.py` fills. A hole on a line of its own
stands for statements. Throughout a program, `x` has the shape (any, any, 3) and `y` the shape (3,).
"""

MODULE = """\
import contextlib
import itertools
import math
import types

import torch
import torch.nn.functional as F

LOG = []


def pad_rows(x, multiple):
    pad = 0
    if x.shape[0] % multiple:
        pad = multiple - x.shape[0] % multiple
        x = F.pad(x, (0, 0, 0, 0, 0, pad))
    return x, pad


def choose_scale(size):
    if size > 3:
        return 0.5
    return 2 if size == 2 else -1.0


def clip_sum(y):
    if y.sum() > 1:
        return y / y.sum()
    return y


def log_call(y):
    LOG.append(1)
    return y + len(LOG) / 8


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))
        self.register_buffer("total", torch.tensor([0.5, -1.0, 2.0]))
        self.count, self.call_count, self.cache = 0, 0, None

    def mix(self, y, size):
        return self.layers[0](y) if size % 2 else self.layers[1](y).tanh()

    def count_call(self, y):
        self.count += 1
        return y + self.count / 8

    def forward(self, given):
        n, m = given.shape[:2]
        x, y = given + 0.25, given.sum((0, 1)).sin()
        flag, pad, parts, options = 0, 0, [], types.SimpleNamespace(scale=1, bias=y * 0)
        $statements
        return x * options.scale, y + options.bias + sum(parts) + (flag + pad) / 8
"""
SIDE_EFFECT_PROLOGUE = """\
self.count, self.cache, counter, counts = 0, None, itertools.count(), {"calls": 0}
LOG.clear()"""

SIZES = ["n", "n", "m", "x.shape[0]", "x.shape[1]", "x.size(0)", "(n + m)", "n * m", "(n + 1) // 2"]
SIZE_TESTS = [
    "$size > $k",
    "$size == $k",
    "$size != $k",
    "$size % 2",
    "$size % 3 == 0",
    "1 < $size <= $k + 1",
    "$size in (2, 5)",
    "n == m",
    "n < m",
    "n",
    "x.shape != given.shape",
    "x.numel() > 6 * $k",
    "flag",
    "pad",
    "parts",
    "isinstance(n, int)",
]
DATA_TESTS = [
    "y.sum() > 0",
    "y[0] > y[1]",
    "x.sum() > 0",
    "(x > 1.5).any()",
    "(y > -0.5).all()",
    "given.sum().item() < 0",
    "(given > 0).sum() > $size",
    "y[y > 0].shape[0] > 1",
]

STATEMENTS = [
    "x = x.sin()",
    "x = x * $k",
    "x = x + torch.tensor([1.0, $k.0, 3.0])",
    "x = self.layers[0](x)",
    "x = self.layers[1](x)",
    "x = x + y",
    "y = y + x.sum((0, 1)).tanh()",
    "y = self.layers[2](y).tanh()",
    "x = x + $size",
    "x = x / ($size + 1) ** 0.5",
    "x = x.cumsum(1)",
    "y = y + x[0, -1]",
    "y = y + self.total",
    "assert $size != $k",
    "with torch.no_grad():\n    y = y * $size / 8",
    # Views and sizes.
    "x = x.transpose(0, 1)",
    "x = x.contiguous()",
    "x = x[::2]",
    "x = x[1:]",
    "x = x[:, :$k]",
    "x = x[-$k:]",
    "x = x[: x.shape[0] - pad]",
    "x = torch.cat([x, x.cos()], 1)",
    "x = F.pad(x, (0, 0, 0, x.shape[1] % 2))",
    "x = x.flatten(0, 1)[:, None]",
    "x = x + torch.arange(x.shape[1])[:, None]",
    # In-place writes, also through an alias.
    "x += 1",
    "x[:1] *= 2",
    "x.relu_()",
    "y.mul_(0.5)",
    "given.add_(1)",
    "x = given",
    "x = given.transpose(0, 1)",
    "x.contiguous().mul_(2)",
    "alias$id = x\n$branch\nx.add_(1)\ny = y + alias$id.sum().sin()",
    # Python values that a branch assigns and a later statement reads.
    "flag += 1",
    "flag = $size % 3",
    "x = x * 2 if $test else x",
    "y = y * (($size_test) and 2 or 0.5)",
    "parts.append(y.cos())",
    "parts = [y * $k, *parts[:1]]",
    "options.scale = $k",
    "options.bias = y.sin()",
    "x, pad = pad_rows(x, $k + 1)",
    "y = y * choose_scale($size)",
    "y = self.mix(y, $size)",
    "if x.shape[1] % 3 != 0:\n    x = F.pad(x, (0, 0, 0, 3 - x.shape[1] % 3))",
    "if x.shape[0] > $k:\n    x = x[:$k]",
    """\
extra$id = 0
if x.shape[0] % 4:
    extra$id = 4 - x.shape[0] % 4
    x = F.pad(x, (0, 0, 0, 0, 0, extra$id))
x = x.cumsum(0)[: x.shape[0] - extra$id]""",
    # Errors that the model catches.
    "try:\n    y = y + x[$k, 0]\nexcept IndexError:\n    $statement",
    "try:\n    flag += 6 // ($size - $k)\nexcept ZeroDivisionError:\n    $statement",
    "with contextlib.suppress(RuntimeError):\n    x = x.reshape(x.numel() // 6, 2, 3)",
    "try:\n    $statement\nfinally:\n    y = y.cos()",
    """\
try:
    if $test:
        raise KeyError("caught")
    $statement
except KeyError:
    y = -y""",
]
BUFFER_STATEMENTS = ["self.total += y", "self.total[:1].mul_(0.5)"]
CONVERSION_STATEMENTS = [
    "x = x.reshape(len(x), x.shape[1], 3) + len(given)",
    "y = y / math.sqrt($size + 1)",
    "x = x[: int(x.shape[0] / 2) + 1]",
    "y = y + float($size) / 8",
    "flag += math.ceil($size / 3) + round($size / 4)",
]
DATA_STATEMENTS = [
    "y = clip_sum(y)",
    "y = y + x[x[..., 0] > 0].sum(0).tanh()",
    "if $data_test:\n    raise ValueError('rejected')",
    "rows$id = x[x[..., 0] > 0]\nif rows$id.shape[0] > 0:\n    y = y + rows$id.amax(0)",
    """\
rows$id = given[given[..., 1] > 0]
if $data_test:
    rows$id = rows$id.cos()
y = y + rows$id.sum(0).tanh()""",
    "for layer in self.layers:\n    y = layer(y)\n    if $data_test:\n        break",
    "for layer in self.layers[1:]:\n    if $data_test:\n        continue\n    y = layer(y)",
    "for index in (y > 0).nonzero()[:, 0]:\n    y = self.layers[index](y)",
    "while y.abs().sum() > 0.75:\n    y = y * 0.5",
]
SIDE_EFFECTS = [
    "y = self.count_call(y)",
    "y = log_call(y)",
    "y = y + next(counter) / 8",
    'counts["calls"] += 1\ny = y + counts["calls"] / 8',
    "self.count += 1\nflag = self.count",
    "y = y if self.cache is None else y + self.cache\nself.cache = y.sin()",
    "self.call_count += 1\ny = y + self.call_count % 3",
]
SIDE_EFFECT_EPILOGUE = 'y = y + (self.count + len(LOG) + next(counter) + counts["calls"]) / 8'

BRANCHES = [
    "if $test:\n    $block",
    "if $test:\n    $block\nelse:\n    $block",
    "if $test:\n    $block\nelse:\n    $block",
    "if $test:\n    $statement\nelif $test:\n    $statement\nelse:\n    $statement",
    "if $test:\n    $statement\n    return x.cos(), y * $k",
]

LOOP_HEADERS = [
    "for i in range(x.shape[0]):\n    row = x[i]",
    "for i in range(n):\n    row = given[i]",
    "for i in range(x.size(1)):\n    row = x[:, i]",
    "for i in range(1, len(x)):\n    row = x[i] - x[i - 1]",
    "for i in range($k - 1, x.shape[0], 2):\n    row = x[i]",
    "for i in range(x.shape[0] - 1, -1, -1):\n    row = x[i]",
    "for i in reversed(range(x.shape[0])):\n    row = x[i]",
    "for i in range(0, x.shape[0], $k + 1):\n    row = x[i : i + 2].sum(0)",
    "for i in range(x.shape[0]):\n    row = x[: i + 1].mean(0)",
    "for i, row in enumerate(x):",
    "for i, row in enumerate(x.unbind(0), 1):",
    "for i, (row, other) in enumerate(zip(x, x.flip(0))):\n    row = row * other.cos()",
    "for i, row in zip(range(n), x):",
    "for i, chunk in enumerate(x.split($k + 1)):\n    row = chunk.sum(0)",
]
"""Each binds the integer `i` and the tensor `row`, of the shape (any, 3)."""
LOOPS = [
    "$header\n    $steps",
    "$header\n    $steps",
    """\
outputs = []
$header
    $steps
    outputs.append(row + y)
if outputs:
    x = torch.stack(outputs)""",
    """\
outputs = [y]
$header
    $steps
    outputs.append((outputs[-1] + row.sum(0)).tanh())
y = torch.cat(outputs).view(-1, 3).cumsum(0).mean(0)""",
    """\
state = None
$header
    state = row if state is None else (state + row).tanh()
    $steps
if state is not None:
    y = y + state.sum(0)""",
    """\
output = torch.zeros_like(x)
for i in range(x.shape[0]):
    row = x[i]
    $steps
    output[i] = row * y
x = output""",
    """\
chunks = []
for i in range(0, x.shape[0], $k + 1):
    chunk = x[i : i + 3]
    chunks.append(chunk.cumsum(0) + y)
x = torch.cat([x[:0], *chunks])""",
    "x = torch.cat([chunk.cumsum(0) for chunk in x.split($k + 1)])",
    "x = torch.stack([(row * i).sin() + y for i, row in enumerate(x)])",
    "y = y + sum(row.sum(0).tanh() for row in x)",
    "for i in range(1, x.shape[0]):\n    x[i] += x[i - 1].tanh()",
    "for row in x:\n    row.mul_(y)",
    "for _ in range($size // 2):\n    y = self.layers[0](y).tanh()",
    "i = 0\nwhile i < x.shape[0]:\n    row = x[i]\n    $steps\n    i += $k",
]
STEPS = [
    "y = (y + row.sum(0)).tanh()",
    "y = (y + row.sum(0)).tanh()",
    "y = self.layers[0](y) + row.sum(0).sin()",
    "y = y * 0.5 + i / 8",
    "y = y.view(3, 1).sin().view(3) + row.sum(0).cos()",
    "y.mul_(0.5).add_(row.sum(0))",
    "row = row.cos()",
    "flag += 1",
    "flag = (flag + i) % 5",
    "y = y + flag / 64",
    "options.bias = (options.bias + row.sum(0)).sin()",
    "for cell in row:\n    y = (y - cell).tanh()",
    "for j in range(i % 3):\n    y = y.cos() + j",
]
BUFFER_STEPS = ["self.total += row.sum(0).tanh()"]
STEP_BRANCHES = ["if $step_test:\n    $step", "if $step_test:\n    $step\nelse:\n    $step"]
STEP_TESTS = ["i == 0", "i % 2", "i > $k", "i == n - 1", "m > 2"]
DATA_STEP_TESTS = ["row.sum() > 0", "y[0] > 0"]
