"""Error messages and suggestions. Each suggested fix is applied, and the model exported again."""

import copy
import inspect
import io
import pickle
import random
import re
import textwrap

import pytest
import torch
from torch._dynamo.exc import UserError
from torch.export import Dim
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes as refine
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)

import dimwise as dw
from support.size_ranges import Model
from support.torch_models import size


def export_function(function, sizes, dims, **options):
    """Exports `function` on vectors of the lengths `sizes`, declared as `dims`."""
    shapes = {"inputs": tuple({0: dim} for dim in dims)} if isinstance(dims, list) else dims
    inputs = tuple(torch.ones(n) for n in sizes)
    return torch.export.export(Model(function), inputs, dynamic_shapes=shapes, **options)


def capture_export_error(*arguments, **options):
    """Returns the message of the error that exporting with `arguments` and `options` raises."""
    with pytest.raises(UserError) as error_info:
        export_function(*arguments, **options)
    return error_info.value.msg


def parse_suggested_shapes(message):
    """Returns the `dynamic_shapes` that the code in `message` defines."""
    names = {}
    exec(textwrap.dedent(re.search(r"shapes export:\n((    .*\n)+)", message)[1]), names)
    return names["dynamic_shapes"]


def list_dim_values(dim, limit=70):
    """Returns the sizes that `dim` admits, for root values up to `limit`."""
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", int)
    return [derive(n) for n in range(root.min, min(root.max, limit) + 1)]


def find_source_line(function, substring):
    """Returns the first line of `function` that contains `substring`, as messages print it."""
    lines, start = inspect.getsourcelines(function)
    number, text = next((n, text) for n, text in enumerate(lines, start) if substring in text)
    return f"test_messages.py:{number}: {text.strip()}"


def branch_on_multiple_of_four(x):
    if x.shape[0] % 4 == 0:
        return x + 1
    return x - 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_branch_error_has_a_line_a_failing_size_and_both_fixes(plugin, strict):
    rows = Dim("rows", min=16, max=64)
    message = capture_export_error(branch_on_multiple_of_four, [20], [rows], strict=strict)
    assert find_source_line(branch_on_multiple_of_four, "if") in message
    failing_size = int(re.search(r"needs rows % 4 == 0, which fails at rows=(\d+)", message)[1])
    assert 16 <= failing_size <= 64 and failing_size % 4
    assert "dimwise.torch.export" in message and "torch._check" not in message
    for shapes in parse_suggested_shapes(message), refine(message, {"inputs": ({0: rows},)}):
        assert list_dim_values(shapes["inputs"][0][0]) == list(range(16, 65, 4))
        export_function(branch_on_multiple_of_four, [20], shapes, strict=strict)


def test_a_branch_at_an_example_of_one(plugin):
    message = capture_export_error(lambda x: x * 2 if x.shape[0] > 1 else x, [1], [Dim("b", max=9)])
    assert "needs b <= 1, which fails" in message and "dimwise.torch.export" in message


def test_an_existing_check_is_not_suggested_again(plugin):
    def function(x):
        torch._check(x.shape[0] % 4 == 0)
        return x + 1

    message = capture_export_error(function, [4], [Dim("rows", max=64)])
    assert "The model asserts it" in message and "dimwise.torch.export" not in message
    program = export_function(
        function, [4], parse_suggested_shapes(message)
    )  # the example is at the lower bound
    assert all(program.module()(torch.ones(n)).shape == (n,) for n in (4, 8, 64))


@pytest.mark.parametrize("dim", [Dim("b"), Dim.DYNAMIC], ids=["named", "dynamic"])
@pytest.mark.parametrize(
    ("specializing", "advice", "corrected"),
    [
        (lambda x, y: (x + y) / len(x), "Use x.shape[0]", lambda x, y: (x + y) / x.shape[0]),
        (lambda x, y: y * int(x.shape[0]) + x, "Remove the call", lambda x, y: y * x.shape[0] + x),
        (lambda x, y: y + sum(x[i] for i in range(x.shape[0])), "loop", lambda x, y: y + x.sum()),
    ],
)
def test_a_specialization_is_attributed_to_the_conversion(
    plugin, dim, specializing, advice, corrected
):
    message = capture_export_error(specializing, [4, 4], [dim, dim])
    assert "== 4, which fails" in message
    assert dim is Dim.DYNAMIC or message.count("This line needs") == 1
    assert "b == b" not in message and "torch._check" not in message
    assert advice in message
    export_function(corrected, [4, 4], [dim, dim])
    export_function(specializing, [4, 4], parse_suggested_shapes(message))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x + 1 if x.shape[0] == len("four") else x, "branches"),
        (lambda x: x + torch.ones(len("four")), None),
        (lambda x: x * "abcde".index("abcde"[x.shape[0]]), "to a Python number"),
    ],
)
def test_advice_depends_on_how_the_line_uses_the_size(plugin, function, advice):
    after = (
        capture_export_error(function, [4], [Dim("n")])
        .partition("which fails at")[2]
        .splitlines()[1]
    )
    assert advice in after if advice else after.endswith("these shapes export:")


@pytest.mark.parametrize(
    ("function", "sizes", "expected"),
    [
        (lambda x, y: x + y, [6, 6], "a"),
        (lambda x, y: x + y[1:], [6, 7], "a + 1"),
        (lambda x, y: x.repeat(2) + y, [6, 12], "2*a"),
    ],
)
def test_unified_dims_get_one_name(plugin, function, sizes, expected):
    dims = [Dim("a", min=3, max=40), Dim("b", min=5, max=30)]
    message = capture_export_error(function, sizes, dims)
    shapes = parse_suggested_shapes(message)
    assert shapes["inputs"][1][0].__name__ == expected
    assert set(list_dim_values(shapes["inputs"][1][0])) <= set(range(5, 31))
    export_function(function, sizes, shapes)
    export_function(function, sizes, refine(message, {"inputs": tuple({0: dim} for dim in dims)}))


def test_a_guard_inside_torch_is_attributed_to_the_calling_line(plugin):
    def function(x):
        return torch.nn.functional.conv1d(x[None, None], torch.ones(1, 1, 14), stride=14)

    message = capture_export_error(function, [112], [Dim("n", min=5, max=1024)])
    assert find_source_line(function, "conv1d") in message
    export_function(function, [112], parse_suggested_shapes(message))
    export_function(function, [112], refine(message, {"inputs": ({0: Dim("n", min=5, max=1024)},)}))


def test_a_range_with_one_multiple_in_it(plugin):
    """torch's own suggestion ends in "Cannot create Dim with inconsistent min"."""
    message = capture_export_error(branch_on_multiple_of_four, [20], [Dim("rows", min=18, max=22)])
    assert find_source_line(branch_on_multiple_of_four, "if") in message
    assert message.endswith("Suggested fixes:\n  rows = 20")
    export_function(branch_on_multiple_of_four, [20], parse_suggested_shapes(message))


@pytest.mark.fuzz
def test_suggested_shapes_export_and_stay_on_the_traced_path(plugin):
    rng = random.Random(0)
    forms = ["n % {a} == {b} % {a}", "n // {a} > {b}", "n != {c}", "(n + {b}) // {a} % 2 == 0"]
    forms += ["n * n < {c} * {b}", "n < {c}", "-n // {a} * {a} == -n"]
    for _ in range(25):
        numbers = {"a": rng.randint(2, 7), "b": rng.randint(1, 5), "c": rng.randint(9, 50)}
        tests = [form.format(**numbers) for form in rng.sample(forms, 2)]
        path = eval(f"lambda n: bool({tests[0]}) + 2 * bool({tests[1]})")
        example = rng.randint(4, 60)

        def function(x, path=path):
            return x * path(x.shape[0])

        try:
            export_function(function, [example], [Dim("n", min=4, max=60)])
        except UserError as error:
            assert "shapes export" in error.msg, (tests, example)
            shapes = parse_suggested_shapes(error.msg)
            export_function(function, [example], shapes)
            sizes = list_dim_values(shapes["inputs"][0][0]) if shapes["inputs"][0] else [example]
            assert example in sizes and {path(n) for n in sizes} == {path(example)}, tests


def test_a_data_dependent_branch_gets_a_check_that_works(plugin):
    def function(x, fact=None):
        n = x.long().item()
        torch._check(n >= 10)
        exec(fact or "")
        return x + 1 if n % 4 == 0 else x - 1

    with pytest.raises(GuardOnDataDependentSymNode) as error_info:
        export_function(function, [1], None)
    message = str(error_info.value)
    assert (
        find_source_line(function, "return") in message
        and find_source_line(function, "item") in message
    )
    for outcome, result in ("true", 1), ("false", -1):
        value, fact = re.search(rf"is {outcome} at n=(\d+)\. .* add: (.*)", message).groups()
        program = export_function(lambda x, fact=fact: function(x, fact), [1], None)
        assert program.module()(torch.tensor([float(value)])) == int(value) + result


def test_a_data_dependent_flag_is_checked_by_its_name(plugin):
    def function(x, fact=""):
        has_any = x.bool().any().item()
        exec(fact)
        return x + 1 if has_any else x - 1

    with pytest.raises(GuardOnDataDependentSymNode, match="whether has_any,") as error_info:
        export_function(function, [3], None)
    facts = re.findall(r"If it is always \w+, add: (.*)", str(error_info.value))
    for fact, value in zip(facts, (1.0, 0.0), strict=True):
        program = export_function(lambda x, fact=fact: function(x, fact), [3], None)
        assert program.module()(x := torch.full((3,), value)).equal(function(x))


def test_an_unbacked_integer_is_explained(plugin):
    with pytest.raises(
        GuardOnDataDependentSymNode, match=r"(?s)Remove the call.*torch\._check\(u0 == "
    ):
        int(ShapeEnv().create_unbacked_symint())


def test_a_marked_dim_is_explained_too(plugin):
    x = torch.ones(20)
    torch._dynamo.mark_dynamic(x, 0, min=4, max=50)
    with pytest.raises(
        ConstraintViolationError,
        match=re.escape(find_source_line(branch_on_multiple_of_four, "if")),
    ):
        torch.compile(branch_on_multiple_of_four, backend="eager")(x)


class CacheModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)

    def forward(self, x, past, *, mask, scale=1):
        keys = self.project(x)
        joined = [torch.cat([layer["keys"], keys], 1) for layer in past]
        torch._check(x.shape[1] % 2 == 0)
        return sum(joined[1:], joined[0]) * mask[..., None] * scale


def create_cache_inputs(batch, new, old):
    past = [{"keys": torch.randn(batch, old, 8)} for _ in range(5)]
    return (torch.randn(batch, new, 8), past), {"mask": torch.ones(batch, new + old), "scale": 2}


def test_suggested_dims_export_and_print_as_python(plugin):
    model, example = CacheModel(), create_cache_inputs(3, 6, 5)
    dims, printed = plugin.suggest_dims(model, *example), {}
    exec(str(dims), printed)
    assert find_source_line(CacheModel.forward, "project") in dims.fixed["x.shape[2]"]
    assert find_source_line(CacheModel.forward, "_check") in str(dims)
    assert "] * 5" in str(dims) and len(str(dims).splitlines()) <= 16
    for shapes in dims, printed["dynamic_shapes"]:
        program = torch.export.export(model, *example, dynamic_shapes=shapes)
        for sizes in (2, 4, 9), (7, 20, 2):
            args, kwargs = create_cache_inputs(*sizes)
            torch.testing.assert_close(program.module()(*args, **kwargs), model(*args, **kwargs))
    report = plugin.report(program)
    assert "past_0_keys ... past_4_keys (5): [batch, " in str(report)
    with pytest.raises(dw.InputError, match="tuple"):
        plugin.suggest_dims(model, torch.ones(2))


def test_suggest_dims_leaves_the_plugin_uninstalled():
    import dimwise.torch

    dims = dimwise.torch.suggest_dims(torch.nn.Linear(3, 2), (torch.ones(4, 3),))
    assert list(dims["input"]) == [0] and "linear.py" in dims.fixed["input.shape[1]"]
    assert not dimwise.torch.is_installed()


def test_each_recompile_gets_its_size_condition_and_line(plugin):
    def function(x, mode):
        y = x + 1 if x.shape[0] > 16 else x
        return y.sin() if mode == "sin" else y.cos()

    compiled = torch.compile(function, backend="eager")
    for n, mode in (4, "sin"), (8, "sin"), (9, "sin"), (32, "sin"), (32, "cos"):
        compiled(torch.ones(n), mode)
    summary = plugin.summary()
    (entry,) = summary.functions
    first, static, branch, other = (graph.cause for graph in entry.graphs)
    assert first is None and static.changed == {"x.shape[0]": (4, 8)}
    assert (branch.changed, branch.condition) == ({"x.shape[0]": (8, 32)}, "x.shape[0] <= 16")
    assert branch.line == find_source_line(function, "> 16") and branch.line in str(summary)
    assert not other.changed and "mode == 'sin'" in other.condition
    assert "4 graphs" in str(copy.deepcopy(summary)) and all(g.seconds > 0 for g in entry.graphs)


def test_a_recompile_for_a_specialized_size_names_the_line(plugin):
    def function(x):
        return sum(x[i] for i in range(x.shape[0]))

    compiled = torch.compile(function, backend="eager", dynamic=True)
    compiled(torch.ones(3)), compiled(torch.ones(5))
    assert plugin.summary().functions[0].graphs[1].cause.line == find_source_line(function, "range")


def test_a_guards_location_pickles_without_dimwise(plugin):
    env, file = ShapeEnv(), io.BytesIO()
    assert size(env, "n", 8) > 4
    pickle.dump(env.guards[0].sloc, file)
    assert b"dimwise.torch" not in file.getvalue()


def test_guards_point_at_the_users_line(plugin):
    env = ShapeEnv()
    assert size(env, "n", 8) > 4
    assert env.guards[0].sloc.framework_loc.filename == __file__
