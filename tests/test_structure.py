"""Imports run one way, the core stays light, and the manual's examples run."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dimwise

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/dimwise"
ORDER = """errors adapters interrupts expr text prove index emit queries shapes program memory loops
sympy torch executorch cli"""
TORCH_ORDER = """install source_locations operator_schemas shape_env domain diagnostics patches
exporter recording verification warmup fit"""
SHAPE_ENV_TABLES = """axioms backed_var_to_val deferred_runtime_asserts divisible guards
replacements replacements_slocs size_like source_name_to_debug_name source_to_var tracked_fakes
unbacked_renamings val_to_var var_to_range var_to_range_sloc var_to_sources var_to_stack"""
LOOPS_ORDER = "errors limits ir frontend analysis transforms backend api"
# Operators on nodes are built on nodes.
BACKWARD = ("dimwise.expr.node", "dimwise.expr.methods")

CONTEXT = """assume assume_lazily assuming bounds decide declare explain facts loop parse pop prover
proves push rough_bounds simplify symbol symbols witness"""
PROVER = """assume assume_lazily bounds decide decide_by_ranges declare expr extents facts
find_point hints in_scope is_in_use mark_loop predicate proves related_facts rough_bounds scope
solved symbols try_assume try_assume_loop witness"""

TREES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in SOURCE.glob("*/**/*.py")
}


def imports_of(module):
    """Our modules that one imports anywhere, for its types and inside functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [
                name if {name, name + ".__init__"} & TREES.keys() else node.module
                for name in members
            ]
        else:
            continue
        yield from (name for name in names if name.startswith("dimwise."))


@pytest.mark.parametrize(
    ("parent", "order"),
    [("dimwise.", ORDER), ("dimwise.loops.", LOOPS_ORDER), ("dimwise.torch.", TORCH_ORDER)],
)
def test_each_package_imports_only_from_those_before_it(parent, order):
    def get_rank(module):
        return [*order.split(), "__init__"].index(module.removeprefix(parent).split(".")[0])

    for module in TREES:
        for name in imports_of(module):
            if module.startswith(parent) and name.startswith(parent):
                assert get_rank(name) <= get_rank(module), (module, name)


def test_no_modules_import_each_other():
    graph = {
        module.removesuffix(".__init__"): {n for n in imports_of(module) if (module, n) != BACKWARD}
        for module in TREES
    }
    graph["dimwise.expr"].clear()  # it only loads `node` first
    graphlib.TopologicalSorter({m: names - {m} for m, names in graph.items()}).prepare()


def test_the_core_imports_nothing_by_its_name():
    for module, tree in TREES.items():
        if module.split(".")[1] not in ("torch", "cli"):  # these load their own parts on demand
            assert "import_module" not in ast.dump(tree), module


def test_the_source_does_not_use_unittest_mock():
    for module, tree in TREES.items():
        imports = [n for n in ast.walk(tree) if isinstance(n, (ast.Import, ast.ImportFrom))]
        assert not any("mock" in ast.unparse(node) for node in imports), module


def find_table_accesses(tree):
    """Yields the line of each access to a table of torch's ShapeEnv in the syntax `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in SHAPE_ENV_TABLES.split():
            # Other objects have guards too.
            if node.attr != "guards" or ast.unparse(node.value).endswith("env"):
                yield node.lineno


def test_only_the_adapter_and_the_tracing_patches_access_shape_env_tables():
    modules = {
        module
        for module, tree in TREES.items()
        if module.split(".")[1] in ("program", "memory", "torch", "executorch")
        and any(find_table_accesses(tree))
    }
    assert {module.rpartition(".")[0] for module in modules} == {
        "dimwise.torch.shape_env",
        "dimwise.torch.patches.tracing",
    }, modules


def test_a_context_is_a_facade():
    assert {name for name in dir(dimwise.Context) if name[0] != "_"} == set(CONTEXT.split())


def test_other_packages_keep_to_the_interface():
    inner = {name for name in dir(dimwise.Context().prover) if not name.startswith("__")}
    used = set()
    for module, tree in TREES.items():
        if module.split(".")[1] in ("prove", "index"):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value).rpartition(".")[2].strip("_")
                if owner == "prover":
                    used.add(node.attr)
                    assert node.attr in PROVER.split(), (module, node.lineno)
                elif owner in ("ctx", "context"):
                    hidden = (inner | {"_first", "_others"}) - set(CONTEXT.split())
                    assert node.attr not in hidden, (module, node.lineno)
    assert "scope" in used and set(PROVER.split()) <= inner


def test_every_public_name_loads():
    assert all(hasattr(dimwise, name) and name in dir(dimwise) for name in dimwise.__all__)
    assert dimwise.ShapeEnv.__name__ == "ShapeEnv"
    assert not hasattr(dimwise, "Printer")


def test_the_core_imports_no_heavy_library():
    code = "import sys, dimwise; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"sympy", b"torch", b"z3", b"numpy", b"msgspec", b"tqdm"} & set(loaded.split())


def iterate_examples():
    """Yields the Python blocks of each page as test parameters.

    An example that downloads a model is a separate, slow test. It ends at the next block that
    starts with an import.
    """
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        blocks, is_pretrained = {False: [], True: []}, False
        for block in re.findall(
            r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
        ):
            if block.startswith(("import ", "from ")):
                is_pretrained = "from_pretrained" in block
            blocks[is_pretrained].append(block)
        yield pytest.param(blocks[False], id=page.name)
        if blocks[True]:
            yield pytest.param(blocks[True], id=f"{page.name}-pretrained", marks=pytest.mark.slow)


@pytest.mark.parametrize("blocks", list(iterate_examples()))
def test_examples_run(blocks, tmp_path):
    if not blocks:
        pytest.skip("the page has no Python")
    for name in re.findall(r"\b(torch|executorch|numpy|sympy|transformers)\b", "".join(blocks)):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"the page needs {name}")
    (tmp_path / "example.py").write_text("\n".join(blocks))
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
