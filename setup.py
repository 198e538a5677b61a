"""Compiles the hot packages with mypyc. Without a C compiler they are installed as source."""

import os
import re
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError, ExecError, PlatformError, SetupError

COMPILED = [
    "expr/*.py",
    "text/*.py",
    "prove/*.py",
    "index/*.py",
    "emit/*.py",
    "queries/answer.py",
    "shapes/error_messages.py",
    "shapes/arguments.py",
    "shapes/branching.py",
    "shapes/conditions.py",
    "shapes/definitions.py",
    "shapes/domain.py",
    "shapes/env.py",
    "shapes/guard_store.py",
    "shapes/preconditions.py",
    "shapes/pruning.py",
    "shapes/static.py",
    "shapes/values.py",
    "memory/arena.py",
    "memory/peak_search.py",
    "memory/greedy.py",
    "memory/period.py",
    "memory/search.py",
    "memory/verifier.py",
    "loops/backend/addresses.py",
]


def find_compiled_modules(root, patterns):
    """Returns the modules under `root` that match `patterns`, each of which must match one."""
    paths = []
    for pattern in patterns:
        matches = sorted(path for path in root.glob(pattern) if path.name != "__init__.py")
        if not matches:
            raise SetupError(f"the COMPILED pattern {pattern!r} matches no module in {root}")
        paths += matches
    return paths


def remove_acyclic_trashcan(source):
    """Returns the C code `source` without trashcan macros in deallocators of acyclic classes.

    CPython's trashcan defers the deallocation of objects nested 50 deep, and links them through
    their GC headers. mypyc 2.5 also applies it to instances of acyclic classes, which have no GC
    header, and so corrupts memory. This can go when mypyc omits the macros for such classes.
    """

    def repair_deallocator(match):
        has_gc_header = "PyObject_GC_UnTrack" in match[0]
        return match[0] if has_gc_header else re.sub(r" *CPy_TRASHCAN_.*\n", "", match[0])

    deallocator = re.compile(r"^\w+_dealloc\(.*\)\n\{\n(?: .*\n)*", re.MULTILINE)
    repaired = deallocator.sub(repair_deallocator, source)
    if repaired == source or "CPy_TRASHCAN_" in deallocator.sub("", source):
        raise SetupError("mypyc's C code has changed: update or delete remove_acyclic_trashcan")
    return repaired


def create_extensions():
    """Generates C with mypyc and returns its extension modules; none for an interpreted build."""
    # A built extension shadows the source beside it, so editable installs stay interpreted.
    if os.environ.get("DIMWISE_INTERPRETED") or "editable_wheel" in sys.argv:
        return []
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # mypyc_signals.c has an unlocked static flag
        raise PlatformError(
            "the compiled build of dimwise needs the GIL: on a free-threaded Python, "
            "set DIMWISE_INTERPRETED=1 to install the interpreted build"
        )
    from mypyc.build import mypycify

    paths = find_compiled_modules(Path("src/dimwise"), COMPILED)
    library, *shims = mypycify(
        # Modules that stay interpreted use extras, which the build environment does not have.
        ["--follow-imports=silent", *(path.as_posix() for path in paths)],
        opt_level=os.environ.get("DIMWISE_OPT_LEVEL", "2"),
        debug_level="0",
        group_name="dimwise.compiled",
    )
    (c_file,) = map(Path, library.sources)
    c_file.write_text(remove_acyclic_trashcan(c_file.read_text(encoding="utf-8")), encoding="utf-8")
    if sys.platform == "linux":  # most of the work is calls into the interpreter
        library.extra_compile_args = [*library.extra_compile_args, "-fno-plt"]
    library.sources.append("src/mypyc_signals.c")
    library.define_macros.append(("PyNumber_Multiply", "multiply_despite_signals"))
    return [library, *shims]


class BuildAllOrNothing(build_ext):
    """The extensions share one library, so a failure has to leave none of them behind."""

    def run(self):
        """Builds every extension, or none if the C compiler is missing or fails."""
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError) as error:
            if os.environ.get("CIBUILDWHEEL"):  # a released platform wheel must be compiled
                raise
            self.warn(f"installing dimwise uncompiled: {error}")
            for output in self.get_outputs():
                Path(output).unlink(missing_ok=True)
            self.extensions = []


class BuildWithStartupFiles(build_py):
    """`DIMWISE=1` needs files at the top of site-packages, which no setting can put there.

    Python 3.14 runs `dimwise.pth`. From 3.15 on, `dimwise.start` runs in its place (PEP 829), so
    `dimwise.pth` can go with the support for 3.14.
    """

    def run(self):
        """Builds the packages and copies the startup files beside them."""
        super().run()
        install = self.get_finalized_command("install")
        for path in ("src/dimwise.pth", "src/dimwise.start"):
            self.copy_file(path, install.install_lib if self.editable_mode else self.build_lib)


if __name__ == "__main__":
    setup(
        ext_modules=create_extensions(),
        cmdclass={"build_ext": BuildAllOrNothing, "build_py": BuildWithStartupFiles},
    )
