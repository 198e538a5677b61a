"""Random tensor programs with dynamic sizes, data-dependent values, checks and control flow.

A program is the source of a function `f` over some of these parameters:

    x   a matrix [n, m]
    y   a vector [w]
    z   a tensor [b, c, h, d], contiguous or channels-last
    a   a matrix [r, m] that shares the storage of `x`; each call has its own storage offsets
    k   three integers
    p   a Boolean

Each line is drawn from a template, and kept if it runs in eager on the example inputs.
"""

import itertools
import math
import random
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

DIMENSIONS = {"x": "nm", "y": "w", "z": "bchd", "a": "rm", "k": "", "p": ""}
TABLE = torch.arange(256.0).mul(0.37).sin()
KERNEL = torch.arange(72.0).mul(0.9).cos().view(8, 1, 3, 3)


class Ring(torch.autograd.Function):
    """Reads `count` elements of a ring buffer. Its backward has its own index arithmetic."""

    @staticmethod
    def forward(ctx, x, count):
        ctx.length = x.shape[0]
        return x[torch.arange(count, device=x.device) % ctx.length]

    @staticmethod
    def backward(ctx, grad):
        indices = torch.arange(grad.shape[0], device=grad.device) % ctx.length
        return grad.new_zeros(ctx.length).index_add(0, indices, grad), None


def sum_blocks(vector, k, block_size, start):
    """A `cond` branch whose view asserts that the length of `vector` is k[0] * block_size."""
    block_count = k[0].item()
    torch._check(block_count >= 0)
    return vector[start:].reshape(-1).contiguous().view(block_count, block_size).sum()


def in_prefix(vector, k, min_length):
    """A `cond` branch that sums the first k[1] elements, and checks `k[1] >= min_length`."""
    length = k[1].item()
    torch._check(length >= min_length)
    torch._check(length <= vector.shape[0])
    return vector.narrow(0, 0, length).sum()


def run_cond(predicate, true_branch, false_branch, operands):
    return (true_branch if predicate else false_branch)(*operands)


def run_while_loop(condition, body, state):
    while condition(*state):
        state = body(*state)
    return state


# torch's control-flow operators compile even in eager, so the oracle uses Python's.
PYTHON_CONTROL_FLOW = {"cond": run_cond, "while_loop": run_while_loop}
TORCH_CONTROL_FLOW = {"cond": torch.cond, "while_loop": torch.while_loop}


def make_namespace(control_flow, device):
    """Returns the globals of a program."""
    namespace = {"torch": torch, "F": F, "math": math, "DEVICE": device}
    namespace |= {"TABLE": TABLE.to(device), "KERNEL": KERNEL.to(device)}
    namespace |= {"Ring": Ring, "sum_blocks": sum_blocks, "in_prefix": in_prefix}
    return namespace | control_flow


# Placeholders: V, A, B and T are tensors of 1, 2, 3 and 4 dimensions; S is a size, U a
# data-dependent integer, and N either; C is a constant; D, E and G are dimensions below 2, 3 and 4;
# Q is a predicate; R is arithmetic on sizes that raises at size 1.
MATRICES = """A.t() | A.t().contiguous() | A[:C] | A[C:] | A[-C:] | A[:, :C] | A[:, C:] | A[:, -C:]
| A[::C] | A[:, 1::C] | A[:N] | A[:, N:] | A[:, -N:] | A[: N // C]
| A[1:] - A[:-1] | A + A.sum(D, True) | A * R | A - A[:1]
| A * A | F.pad(A, (C, 0, 0, N % C)) | F.pad(A, (0, -S % C)) | F.pad(A, (0, N - S)) | A.flip(D)
| A.roll(C, D) | A.repeat(2, 1) | A.repeat_interleave(2, D) | torch.cat([A, A], D) | A.cumsum(D)
| V.reshape(-1, C) | F.pad(V, (0, -S % C)).view(-1, C) | V[:, None] * V[None, :C] | A.softmax(D)
| V.expand(C, -1) | A[A.sum(1) > 0] | A.chunk(2, D)[0] | A.reshape(A0.shape[1], -1) | A.triu(1)
| F.conv2d(F.pad(A, (1, 1, 1, 1))[None, None], KERNEL, None, C)[0, 3] | A0 @ A0.t()
| F.conv2d(V.expand(1, 1, 192, -1), KERNEL, None, 1, 1)[0, 0, :2] | A.narrow(0, 0, N)
| F.max_pool2d(A[None], 2, 2, 1, ceil_mode=True)[0] | F.max_pool1d(A[None], 3, 2, 1)[0]
| F.avg_pool2d(A[None], 3, C, 1)[0] | F.interpolate(A[None, None], scale_factor=2.0)[0, 0]
| F.layer_norm(A[:, :1].expand(-1, 3) + TABLE[:3], (3,)) | A.clone() | A.reshape(-1, 1)
| F.scaled_dot_product_attention(*[A[None, None, :, :1] * TABLE[:4]] * 3)[0, 0]
| F.batch_norm(A[:, :1], TABLE[:1], TABLE[1:2]) | A.t().to(torch.float64).float()
| B.sum(E) | B.flatten(1) | T.mean((2, 3))"""
VECTORS = """A.reshape(-1) | A.t().reshape(-1) | A.sum(D) | A.amax(D) | A[0] | A[:, -1] | V[:N] | V[N:]
| V[-C:] | V[:C] | V[::C] | V + V | V[V0 > 0] | V.narrow(0, 0, N) + 0.5 | V.roll(C) | V.flip(0)
| TABLE[torch.arange(N, device=DEVICE) % C] | V.repeat(3)[:3] | V * R | V + R
| V0 + TABLE[torch.arange(V0.shape[0], device=DEVICE) % 128] | torch.cat([V, V]) | V.diff()
| V0[torch.arange(N, device=DEVICE) % V0.shape[0]] | Ring.apply(V, N) | V * A[A0 > 0][:1]
| torch.ones(N, device=DEVICE) | V.topk(min(C, S)).values | V * (100 if Q else 1)
| (V + 1 if Q else V[1:]) | V * (100 if S % C == 0 else 1) | V + N
| torch.arange(N, device=DEVICE).float() // C | T.reshape(-1) | B.amax((1, 2))
| V + cond(p, lambda v, k: sum_blocks(v, k, C, 0), lambda v, k: v.sum(), (V, k))
| V + cond(p, lambda v, k: sum_blocks(v, k, C0, 0), lambda v, k: sum_blocks(v, k, C0, 1), (V, k))
| V + cond(p, lambda v, k: in_prefix(v, k, C), lambda v, k: v.sum(), (V, k))
| V + cond(S > 1, lambda v: v.sum(), lambda v: v.sum() + 9, (V,))
| cond(p, lambda v: v.sin(), lambda v: v.cos(), (V,)).index_put((torch.tensor([0], device=DEVICE),), TABLE[:1])
| while_loop(lambda i, v: i < k[2], lambda i, v: (i + 1, v.roll(1) / 2), (k[2] * 0, V.detach().contiguous()))[1]"""  # noqa: E501
RANK_3_TENSORS = """T.sum(G) | T.flatten(2) | T.flatten(0, 1) | T[:, -1] | T[0] | B.roll(1, E) | B.flip(E)
| B0 + B0[:, :1] | B.transpose(0, 2) + 1 | B.transpose(1, 2).contiguous() | B.softmax(E)
| B0 @ B0.transpose(1, 2) | F.max_pool1d(B, 2, 2, 1) | torch.cat([B0, B0 * 2], E)
| A0[:, None] * A0[:, :C, None] | B0 - B0.mean(E, True)"""  # noqa: E501
RANK_4_TENSORS = """T.permute(0, 2, 3, 1) | T.contiguous() | T.clone() | T * R | T.softmax(G)
| T.contiguous(memory_format=torch.channels_last) | torch.stack([T0, T0], 1).flatten(1, 2)
| T[:, :, 1:] | T[..., ::2] | T[:, :C] | F.pad(T, (1, 0, 0, C)) | T0 - T0.mean(G, True)
| F.conv2d(T[:, :1], KERNEL[:2], None, 1, 1) | F.max_pool2d(T, 2, 2, 1) | F.avg_pool2d(T, 3, 2, 1)
| F.interpolate(T, scale_factor=2.0) | F.group_norm(T, 1, eps=0.1)
| B[:, None].expand(-1, 2, -1, -1) | F.scaled_dot_product_attention(T0, T0, T0)"""
# Pointwise kernels of rank 4 whose indices need one loop variable for each of several dimensions.
REINDEXING = """T.roll(1, G) | T.flip(G) | T0 + T0[:, :1] | T0 * T0[:, :, -1:] | torch.cat([T0, T0], G)
| T.permute(3, 2, 1, 0).contiguous() | T0.transpose(1, 2).reshape(T0.shape) + 1
| T.repeat(1, 2, 1, 1)"""  # noqa: E501
ATTENTION = """F.scaled_dot_product_attention(T0, T0, T0)
| F.scaled_dot_product_attention(*[T.half()] * 3, is_causal=True).float()
| F.scaled_dot_product_attention(*[T0.half()] * 3, T0[:, :1, :, :1].mT > 0).float()"""
WRITES = "a.add_(1) | a.mul_(2) | x.mul_(-1) | x[-1:].add_(3) | a[:, :1].zero_() | a.add_(x.sum(0))"
SIZES = "A.shape[D] | V.shape[0] | (S + C) // C | S % C | S + S | torch.sym_min(S, C)"
PARTIAL_FUNCTIONS = """(1 / (S - 1)) | (S / (S - 1)) | (S // (S - 1)) | (C % (S - 1)) | math.log(S - 1)
| math.log2(S - 1) | math.sqrt(S - 2) | (S - 1) ** -1 | (S - 1) ** -0.5 | (1 / math.sqrt(S - 1))
| (1 / (S // 2))"""  # noqa: E501
DATA = "k[0].item() | k[1].item() | k[2].item() | U + C | U // C | U - U | torch.sym_min(U, S)"
CHECKS = """U >= 0 | U >= 0 | U <= S | U <= S | U <= U | U == S | U < C + S | U % C == 0
| U * C == S | (U + 3) // C <= S | U <= 7.5 | U <= U + C | U >= S // C | S <= 64 | S % 2 == 0
| U >= C | torch.sym_min(S, C) <= S"""
# No predicate separates 0 or 1 from larger sizes: torch.export evaluates those for sizes of 2 and
# more, without a guard.
PREDICATES = "S % C == 0 | S > C | S // C == S | S <= S | U <= S | U < U | U >= 0 | U != 0"
TEMPLATES = {
    kind: [template.strip() for template in text.split("|")]
    for kind, text in {
        "V": VECTORS,
        "A": MATRICES,
        "B": RANK_3_TENSORS,
        "T": RANK_4_TENSORS,
        "S": SIZES,
        "U": DATA,
        "Q": PREDICATES,
        "R": PARTIAL_FUNCTIONS,
        "check": CHECKS,
        "write": WRITES,
        "attention": ATTENTION,
        "reindexing": REINDEXING,
    }.items()
}
READS_VALUES = re.compile(r"> 0\]|cond\(|while_loop\(")


@dataclass(frozen=True)
class Trial:
    """The inputs of one call."""

    sizes: dict
    k: tuple
    p: bool = True
    row_offsets: tuple = (0, 0)
    """The first rows of `x` and `a` in their storage, if the program has both."""


@dataclass(frozen=True)
class Program:
    seed: int
    source: str
    parameters: str
    ranges: dict
    """The declared (minimum, maximum) of each size."""
    trials: list
    traced_count: int = 1
    """How many leading trials may compile a graph. Export traces the first one."""
    is_channels_last: bool = False
    dynamic: bool | None = True
    """The argument of torch.compile."""
    is_size_oblivious: bool = False
    has_gradients: bool = False

    def build_function(self, control_flow=TORCH_CONTROL_FLOW, device="cpu"):
        exec(self.source, namespace := make_namespace(control_flow, device))
        return namespace["f"]

    def make_inputs(self, trial_index, device="cpu"):
        trial = self.trials[trial_index]
        return make_inputs(self.parameters, trial, self.is_channels_last, device)


def make_inputs(parameters, trial, is_channels_last, device):
    """Returns one tensor for each of `parameters`."""

    def make_tensor(shape, step):
        # A slice of a longer tensor, so that an out-of-bounds read gives different values.
        count = math.prod(shape)
        storage = torch.arange(count + 64.0).mul(step).sin().to(device)
        return storage[:count].view(shape).detach()

    def make_input(name):
        shape = [trial.sizes[dimension] for dimension in DIMENSIONS[name]]
        if not shape:
            return torch.tensor(getattr(trial, name)).to(device)
        if name in "xa" and "a" in parameters:
            start = trial.row_offsets[name == "a"]
            return shared_rows[start : start + shape[0]]
        if name == "z" and is_channels_last:
            return make_tensor([shape[0], *shape[2:], shape[1]], 0.7).permute(0, 3, 1, 2).detach()
        return make_tensor(shape, {"x": 1.7, "y": 2.3, "z": 0.7}[name])

    if "a" in parameters:
        shared_rows = make_tensor([32, trial.sizes["m"]], 1.7).clone()
    return [make_input(name) for name in parameters]


def _expand_template(rng, template, pools):
    """Replaces each placeholder by a variable of `pools`. Raises IndexError if a pool is empty."""
    bindings = {}

    def choose_operand(match):
        kind = match[1]
        if match[0] in bindings:
            return bindings[match[0]]
        if kind in "QR":
            choices = [text for text in TEMPLATES[kind] if pools["U"] or "U" not in text]
            return _expand_template(rng, rng.choice(choices), pools)
        kind = rng.choice("SU") if kind == "N" else kind
        pool = pools[kind] or (pools["S"] if kind == "U" else [])
        text = pool[-1] if kind in "VABT" and rng.random() < 0.6 else rng.choice(pool)
        return bindings.setdefault(match[0], text) if match[2] else text

    # A placeholder with the suffix 0 has one value in its template, with or without the suffix.
    for kind in re.findall(r"\b([VABT])0\b", template):
        template = re.sub(rf"\b{kind}\b", f"{kind}0", template)
    return re.sub(r"\b([VABTSUNCDEGQR])(0?)\b", choose_operand, template)


def _try_line(line, variables, max_element_count):
    """Runs `line`, and adds its result to `variables` unless it raises, is empty or too large."""
    try:
        exec(line, updated := dict(variables))
    except Exception:
        return False
    results = [value for name, value in updated.items() if name not in variables]
    if not all(0 < t.numel() < max_element_count for t in results if isinstance(t, torch.Tensor)):
        return False
    variables.update(updated)
    return True


def _generate_source(rng, kinds, tensors, example, is_channels_last, device):
    """Returns the source and the parameters of a function with one line for each of `kinds`.

    On the device "meta" the tensors may be large, and no line reads their values.
    """
    inputs = make_inputs(tensors + "kp", example, is_channels_last, device)
    variables = make_namespace(PYTHON_CONTROL_FLOW, device) | dict(zip(tensors + "kp", inputs))
    pools = {kind: [] for kind in "VABTSU"}
    pools |= {"C": list("223448"), "D": list("01"), "E": list("012"), "G": list("0123")}
    for name in tensors:
        rank = len(DIMENSIONS[name])
        pools["VABT"[rank - 1]].append(name)
        pools["S"] += [f"{name}.shape[{index}]" for index in range(rank)]
    lines, outputs, line_numbers = [], [], itertools.count()
    for kind in kinds:
        for _ in range(30):
            try:
                text = _expand_template(rng, rng.choice(TEMPLATES[kind]), pools)
            except IndexError:
                continue
            if kind == "U" and not pools["U"] and "item" not in text:
                continue
            if device == "meta" and READS_VALUES.search(text):
                continue
            name = f"t{next(line_numbers)}"
            line = {"check": f"torch._check({text})", "write": text}.get(kind, f"{name} = {text}")
            if _try_line(line, variables, 2**24 if device == "meta" else 20_000):
                lines.append(line)
                pools.get("T" if kind in ("attention", "reindexing") else kind, []).append(name)
                # torch removes an operator whose result is unused, and with it its errors.
                outputs += [name] * isinstance(variables.get(name), torch.Tensor)
                break
    lines.append(f"return {', '.join(outputs or [f'{tensors[0]} + 1'])},")
    body = "".join(f"    {line}\n" for line in lines)
    used = set(re.findall(r"\b[xyzakp]\b", body)) | set("xa" if "a" in tensors else "")
    parameters = "".join(name for name in DIMENSIONS if name in used) or tensors[0]
    return f"def f({', '.join(parameters)}):\n{body}", parameters


def _select_sizes(parameters, values):
    """Returns the entries of `values` for the dimensions of `parameters`."""
    return {key: values[key] for name in parameters for key in DIMENSIONS[name]}


def _set_sizes_to_one(rng, program, trial):
    """Returns `trial` with one, several or all sizes at 1, if possible such that eager runs."""
    function = program.build_function(PYTHON_CONTROL_FLOW)
    candidates = [name for name, (minimum, _) in program.ranges.items() if minimum <= 1]
    for probability in 0.9, 0.7, 0.5, 0.3, 0.1:
        names = [name for name in candidates if rng.random() < probability]
        sizes = trial.sizes | dict.fromkeys(names or rng.sample(candidates, bool(candidates)), 1)
        result = replace(trial, sizes=sizes, row_offsets=(0, 0))
        try:
            function(*make_inputs(program.parameters, result, program.is_channels_last, "cpu"))
        except Exception:
            continue
        break
    return result


def _draw_trial(rng, example, ranges):
    """Returns a trial within `ranges`. It keeps some values of `example`, which checks may need."""
    sizes = {}
    for name, (minimum, maximum) in ranges.items():
        other_sizes = [rng.randint(max(minimum, 2), min(maximum, 20)) for _ in range(3)]
        boundaries = [rng.choice([minimum, maximum]), *[max(minimum, 1)] * 2]
        sizes[name] = rng.choice([*[example.sizes[name]] * 4, *other_sizes, *boundaries])
    size = rng.choice([*sizes.values()])
    k = [rng.choice([*[value] * 6, 0, -1, 101, size, size // 4]) for value in example.k]
    offsets = rng.choice([example.row_offsets, (rng.choice([0, 0, 1]), rng.randint(0, 4))])
    return Trial(sizes, (*k[:2], min(k[2], 9)), rng.random() < 0.5, offsets)


def generate_program(seed, *, is_exported):
    """Returns a program on small tensors. An exported one has one trace and no aliased inputs."""
    rng = random.Random(seed)
    tensors = rng.choices(["xy", "z", "xz", "xa"], [9, 6, 2, 0 if is_exported else 3])[0]
    has_data = rng.random() < (0.6 if tensors == "xy" else 0.1)
    minimums = [0, 1, 1, 1, 2, 4] if is_exported else [0, 1, 1]
    maximums = {"n": rng.choice([9, 16]), "m": 12, "w": 300, "r": 4} | dict.fromkeys("bchd", 7)
    ranges = {name: (rng.choice(minimums), maximum) for name, maximum in maximums.items()}
    # dynamic=True gives equal sizes one symbol, so most examples have distinct sizes.
    sizes = dict(zip("bchd", rng.sample(range(2, 7), 4))) | {"r": rng.randint(2, 3)}
    sizes |= dict(zip("nmw", rng.sample(range(7 if tensors == "xz" else 2, 10), 3)))
    sizes["w"] = rng.choice([sizes["w"], sizes["n"], 8, 12, 50])
    ranges = {name: (min(low, sizes[name]), high) for name, (low, high) in ranges.items()}
    n, w = sizes["n"], sizes["w"]
    k = (rng.choice([w // 4, w // 2, n, w, 2, 3]), rng.choice([n, w, 4, 2]), rng.randint(1, 4))
    example = Trial(sizes, k, True, (0, rng.choice([0, 0, 1, n - 1])))

    kinds = ["U"] * rng.randint(1, 2) + ["check"] * rng.randint(1, 4) if has_data else []
    weights = {"V": 8, "A": 8, "S": 1, "U": has_data, "check": has_data}
    if "z" in tensors:
        weights |= {"T": 14, "reindexing": 10, "B": 8, "V": 3, "A": 3}
    kinds += rng.choices([*weights], [*weights.values()], k=rng.randint(2, 4))
    if "a" in tensors:
        kinds.insert(rng.randrange(len(kinds)), "write")
    kinds.append(rng.choice(["T", "reindexing"]) if "z" in tensors else "V")
    is_channels_last = rng.random() < 0.5
    source, parameters = _generate_source(rng, kinds, tensors, example, is_channels_last, "cpu")

    ranges = _select_sizes(parameters, ranges)
    example = replace(example, sizes=_select_sizes(parameters, sizes))
    program = Program(seed, source, parameters, ranges, [], is_channels_last=is_channels_last)
    ones = _set_sizes_to_one(rng, program, example)
    larger = replace(example, sizes={name: size + 1 for name, size in example.sizes.items()})
    dynamic = True if is_exported or rng.random() < 0.8 else None
    if is_exported:
        traced = rng.choices([[example], [ones]], [4, 1])[0]
    elif dynamic:
        traced = rng.choices([[example], [ones, example], [example, ones]], [6, 7, 1])[0]
    else:
        traced = rng.choice([[larger, example], [ones, example], [larger, ones, example]])
    trials = [*traced, *(trial for trial in (example, ones) if trial not in traced)]
    for index in 0, 1:
        boundaries = {name: bounds[index] for name, bounds in ranges.items()}
        trials.append(Trial(boundaries, k, bool(index)))
    trials += [_draw_trial(rng, example, ranges) for _ in range(10)]
    return replace(
        program,
        trials=trials,
        traced_count=len(traced),
        dynamic=dynamic,
        is_size_oblivious=rng.random() < 0.12,
        has_gradients=not is_exported and "a" not in tensors and rng.random() < 0.15,
    )


def generate_large_program(seed):
    """Returns a program for code generation only, with sizes at which parallelism matters.

    No line reads tensor values. Every trial may compile, and the last has no size of 1.
    """
    rng = random.Random(f"large {seed}")
    tensors = rng.choice(["xy", "z"])
    choices = {"n": [512, 4096], "m": [48, 200], "w": [8192, 30000]}
    choices |= {"b": [4, 16], "c": [3, 8], "h": [40, 128], "d": [32, 64]}
    example = Trial({name: rng.choice(sizes) for name, sizes in choices.items()}, (1, 1, 1))
    kinds = rng.choices(["T", "reindexing", "B"] if tensors == "z" else "AAV", k=rng.randint(2, 3))
    if tensors == "z" and rng.random() < 0.4:
        kinds[0] = "attention"
    is_channels_last = rng.random() < 0.3
    source, parameters = _generate_source(rng, kinds, tensors, example, is_channels_last, "meta")
    example = replace(example, sizes=_select_sizes(parameters, example.sizes))
    batch_dimensions = [name for name in example.sizes if name in "nwb"]
    ones = replace(example, sizes=example.sizes | dict.fromkeys(batch_dimensions, 1))
    doubled = {name: 2 * example.sizes[name] for name in batch_dimensions}
    larger = replace(example, sizes=example.sizes | doubled)
    dynamic, trials = rng.choices(
        [(True, [example]), (True, [ones, example]), (None, [larger, ones, example])], [5, 2, 1]
    )[0]
    return Program(seed, source, parameters, {}, trials, len(trials), is_channels_last, dynamic)
