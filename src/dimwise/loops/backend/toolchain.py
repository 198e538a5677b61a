"""Builds C into a shared library, and loads it."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Final

from dimwise.loops.backend.c_program import REQUIRED_FLAGS
from dimwise.loops.backend.cache import cache_folder, cached
from dimwise.loops.errors import CompilerError

_FLAGS: Final = (
    *REQUIRED_FLAGS,
    *("-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared"),
    "-fprefetch-loop-arrays",  # for loops that call `exp` on rows from memory; Clang ignores it
)
# Apple's compiler has no OpenMP threads; the second choice keeps the vector loops.
_OPENMP: Final = ("-fopenmp", "-fopenmp-simd")
_SOFT_PAUSE: Final = 1


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for name, *options in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return [path, *options]
    looked_for = f"CC is set to {chosen[0]}, which" if chosen else "cc, gcc or clang"
    raise CompilerError(
        f"compiling a kernel needs a C compiler, and {looked_for} was not found: "
        "install GCC or Clang, or set CC"
    )


@cache
def _processor() -> str:
    """Tells apart machines that share a home folder, as `-march=native` code must not travel."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return platform.node()


def load(source: str) -> ctypes.CDLL:
    compiler = _compiler()
    key = repr((source, compiler, os.stat(compiler[0]).st_mtime_ns, _FLAGS, _processor()))
    try:
        with cached(key, partial(_build, compiler, source)) as library:
            return ctypes.CDLL(str(library))
    except OSError as error:
        raise CompilerError(
            f"cannot build the kernel in {cache_folder()}: {error}. "
            "XDG_CACHE_HOME chooses another folder"
        ) from None


def _build(compiler: list[str], source: str, folder: Path) -> Path:
    code, library = folder / "kernel.c", folder / "kernel.so"
    code.write_text(source, encoding="ascii")
    for openmp in _OPENMP:
        command = [*compiler, *_FLAGS, openmp, str(code), "-o", str(library), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            return library
    raise CompilerError(f"{compiler[0]} failed:\n{result.stderr[-2000:]}")


def _stop_openmp_threads() -> None:
    """A forked child would wait for ever on GCC's idle threads, which are not copied into it.

    Each process starts new ones when it next needs them. LLVM's OpenMP sees to this itself.
    """
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)


if os.name == "posix":
    os.register_at_fork(before=_stop_openmp_threads)
