"""Random programs of views, slices, pads and concatenations, compiled and compared with eager."""

import random

import torch
from torch.nn.functional import pad

# Each takes a tensor of three dims with no dim empty, and gives another.
STEPS = [
    "x.permute({order})",
    "x.flip({dim})",
    "x.roll({p} - 2, {dim})",
    "x.reshape(x.shape[2], x.shape[0], x.shape[1])",
    "x.transpose(0, 2).reshape(x.shape)",
    "x.flatten(1).unsqueeze({dim})",
    "x.flatten()[{q} - 1 :: {q}][None, None] if x.numel() > 2 else x",
    "x[:, :, :: {q}]",
    "x[:, x.shape[1] // {q} % x.shape[1] :]",
    "x[:, :, : (x.shape[2] + 1) // 2]",
    "pad(x, ({p}, {q}, 0, {p}))",
    "pad(x.flatten(1), ({p}, {q})).unsqueeze(1)",
    "pad(x, (0, -x.shape[2] % 4)).reshape(x.shape[0], -1, 4)",
    "torch.cat([x, x.flip({dim}) + 1], {dim})",
    "torch.cat([x[:, :, :1], x * 2, x[:, :, -1:]], 2)",
    "x.repeat(1, 1, {q})",
    "x.repeat_interleave({q}, {dim})",
    "x[:, :, None].expand(-1, -1, 16, -1).flatten(2)",
    "x + x.sum({dim}, keepdim=True)",
]


def random_programs(rng, count):
    """One function of several programs: they share a compilation, which costs seconds."""
    lines = ["def programs(start):", "results = []"]
    for _ in range(count):
        lines.append("x = start")
        for step in rng.choices(STEPS, k=rng.randint(2, 4)):
            numbers = {"dim": rng.randrange(3), "p": rng.randint(0, 3), "q": rng.randint(1, 3)}
            lines.append("x = " + step.format(order=rng.sample(range(3), 3), **numbers))
        lines.append("results.append(x + 1)")
    source, namespace = "\n    ".join([*lines, "return results"]), {"torch": torch, "pad": pad}
    exec(source, namespace)
    return namespace["programs"], source


def numbered(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape).clone()


def check_random_programs(seed, other_sizes):
    rng = random.Random(seed)
    programs, source = random_programs(rng, 5)
    compiled = torch.compile(programs, dynamic=True, fullgraph=True)
    compiled(numbered(5, 7, 19))
    admitted = 0
    shapes = [(2, 2, 2), (3, 16, 32), (5, 7, 19), (6, 13, 31), (9, 19, 43)]
    shapes += [
        (rng.randint(2, 9), rng.randint(2, 20), rng.randint(2, 50)) for _ in range(other_sizes)
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in shapes:
            try:
                results = compiled(numbered(*shape))
            except RuntimeError as error:
                assert "recompile" in str(error), source
                continue
            admitted += 1
            expected = programs(numbered(*shape))
            torch.testing.assert_close(results, expected, msg=lambda m, s=shape: f"{m}{s}{source}")
    assert admitted > 1, source
