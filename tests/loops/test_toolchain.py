"""The compiler, the cache of libraries, and forking."""

import os
import subprocess
import sys

import numpy as np
import pytest

from dimwise.loops import CompilerError, parse
from dimwise.loops.backend import toolchain

STORE = "def f(x: f64[1]): x[0] = {}"


def python(script, **env):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env}
    command = [sys.executable, "-c", "import numpy as np, dimwise.loops as loops\n" + script]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def stored(value):
    """In a new process, as this one would not load a library of the same path again."""
    result = python(f"x = np.zeros(1); loops.parse({STORE.format(value)!r}).compile()(x); print(x)")
    return result.stdout.strip() or result.stderr


def test_the_cache_and_the_compiler(tmp_path, monkeypatch):
    kernel = parse("def f(x: f32[1]): x[0] = 1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernel.compile()
    (library,) = (tmp_path / "dimwise").glob("*.so")
    built = library.stat().st_mtime_ns
    kernel.compile()
    assert library.stat().st_mtime_ns == built

    monkeypatch.setenv("XDG_CACHE_HOME", str(library))
    with pytest.raises(CompilerError, match="XDG_CACHE_HOME"):
        kernel.compile()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for compiler, message in [
        ("no-such-cc", "no-such-cc, which was not found"),
        ("false", "failed"),
    ]:
        monkeypatch.setenv("CC", compiler)
        with pytest.raises(CompilerError, match=message):
            kernel.compile()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CompilerError, match="needs a C compiler"):
        kernel.compile()


@pytest.mark.parametrize("damage", ["cut", "swapped", "file", "folder", "parent"])
def test_a_library_that_is_damaged_or_open_to_others_is_not_run(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain.ctypes, "CDLL", lambda path: {"dw_entry_dimwise_f": lambda: 0})
    parse(STORE.format(3)).compile()
    (other,) = tmp_path.rglob("*.so")
    kernel = parse(STORE.format(2))
    kernel.compile()
    (mine,) = set(tmp_path.rglob("*.so")) - {other}
    if damage == "cut":
        mine.write_bytes(mine.read_bytes()[:4096])
    elif damage == "swapped":
        for suffix in (".so", ".sha256"):
            mine.with_suffix(suffix).write_bytes(other.with_suffix(suffix).read_bytes())
    else:
        # Whoever can write there can also make the checksum match.
        mine.unlink()
        monkeypatch.setattr(toolchain, "_build", lambda _, __, aside: other.replace(aside / "k.so"))
        kernel.compile()
        assert stored(2) == "[3.]"
        {"file": mine, "folder": mine.parent, "parent": tmp_path}[damage].chmod(0o777)
    assert stored(2) == "[2.]"


def test_a_loose_umask_leaves_the_cache_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new" / "cache"))
    kernel, before = parse(STORE.format(4)), os.umask(0)
    try:
        kernel.compile()
    finally:
        os.umask(before)
    (library,) = tmp_path.rglob("*.so")
    assert not any(path.stat().st_mode & 0o077 for path in [library, *library.parents][:4])
    library.parent.chmod(0o777)
    with pytest.warns(UserWarning, match="not cached"):
        kernel.compile()(x := np.zeros(1))
    assert x[0] == 4


def test_a_threaded_kernel_works_on_both_sides_of_a_fork():
    script = """
import multiprocessing
run = loops.parse("def k(n: size, x: f64[n]):\\n for i in range(n): x[i] += 2").optimize().compile()
def work():
    run(x := np.ones(2_000_000))
    assert (x == 3).all()
for _ in range(2):
    work()
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    print(child.exitcode)
    child.kill()
"""
    assert python(script, OMP_NUM_THREADS="2").stdout.split() == ["0", "0"]


def test_the_c_of_several_kernels_makes_one_file():
    source = (
        "def {}(n: size, k: i64[n], x: f32[n]):\n for i in range(n): x[i] = max(x[k[i] + 1], 0)"
    )
    library = toolchain.load("".join(parse(source.format(name)).to_c() for name in "fg"))
    assert library.dimwise_f and library.dimwise_g
