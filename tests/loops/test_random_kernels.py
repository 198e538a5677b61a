"""Whatever is done to a kernel, it computes what its first text computes as Python."""

import os
import random
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import count, cycle, islice

import pytest

import dimwise as dw
from dimwise.loops import IntegerOverflowError, TransformError, parse
from dimwise.loops.backend import c_program, toolchain
from dimwise.loops.backend.c_program import generate
from support.integer_kernels import (
    outputs_of,
    python_outputs,
    random_arguments,
    random_integer_kernel,
)
from support.kernels import SIZES, as_python, outcome, random_kernel, random_step
from support.scale import SCALE, SEED, cases

pytestmark = pytest.mark.fuzz


def backwards(text):
    """Runs each marked loop from its end, which is harmless only if the mark is right."""
    return re.sub(r"in (range\(.*\)):  # (parallel|vector).*", r"in reversed(\1):", text)


def test_transformations_keep_the_meaning():
    applied = Counter()
    for case in range(cases(80)):
        rng = random.Random(f"{SEED} {case}")
        source = random_kernel(rng)
        expected = [outcome(as_python(source), n, m) for n, m in SIZES]
        kernel, steps = parse(source), []
        for _ in range(12):
            name, *args = random_step(rng, kernel)
            try:
                kernel = getattr(kernel, name)(*args)
            except TransformError:
                continue
            applied[name] += 1
            steps.append((name, *args))
            text = kernel.to_python()
            function = as_python(backwards(text), bare=True)
            found = [outcome(function, n, m) for n, m in SIZES]
            assert found == expected, f"case {case}\n{source}\n{steps}\n{text}"
            if len(text) > 4000:
                break
        function = as_python(parse(re.sub("  # .*", "", kernel.to_python())).to_python(), bare=True)
        assert outcome(function, *SIZES[-1]) == expected[-1], f"case {case}: read back\n{kernel}"
        overruns = [str(f) for f in kernel.check_bounds() if f.status == "overrun"]
        assert not overruns, f"case {case}\n{source}\n{steps}\n{kernel}"
    assert len(applied) >= (14 if SCALE >= 1 else 10), applied


def compiled_in_batches(kernels, monkeypatch, size=20):
    """`(source, compiled)` for each `(source, kernel)`. One run of the compiler builds many."""
    load, thresholds = toolchain.load, cycle([1, c_program._MIN_PARALLEL_WORK])
    while batch := list(islice(kernels, size)):
        # Or else no loop would have enough work for threads.
        monkeypatch.setattr(c_program, "_MIN_PARALLEL_WORK", next(thresholds))
        usual, extreme, libraries = [], [], {}
        for _, kernel in batch:
            usual.append(code := generate(kernel.program, "check"))
            sizes = {size.symbol: 2**63 * size.signed for size in kernel.program.sizes}
            if not code.assumptions.hold(sizes):
                extreme.append(generate(kernel.program, "check", sizes))
        for codes in filter(None, (usual, extreme)):
            texts = [code.text + code.entry for code in codes]
            libraries |= dict.fromkeys(texts, load("".join(texts)))
        monkeypatch.setattr(toolchain, "load", lambda t, built=libraries: built.get(t) or load(t))
        yield from [(source, kernel.compile("check")) for source, kernel in batch]


def transformed(rng, kernel, steps):
    for _ in range(steps):
        name, *args = random_step(rng, kernel)
        with suppress(TransformError):
            kernel = getattr(kernel, name)(*args)
    return kernel.optimize() if rng.random() < 0.7 else kernel


def test_compiled_code_keeps_the_meaning(monkeypatch):
    def kernels():
        for case in range(cases(15)):
            rng = random.Random(f"{SEED} compiled {case}")
            source = random_kernel(rng, f"case_{case}")
            yield source, transformed(rng, parse(source), 3)

    for source, compiled in compiled_in_batches(kernels(), monkeypatch):
        # The last sizes fill the tiles and lanes of the back end, and leave a remainder.
        for n, m in [*SIZES, *([(35, 17), (9, 34)] if source.count("for") < 12 else [(9, 3)])]:
            expected = outcome(as_python(source), n, m)
            assert outcome(compiled, n, m) == expected, f"{source}\n{compiled.source}"


def test_large_integers_equal_python_or_raise(monkeypatch):
    def kernels():
        for case in count():
            rng = random.Random(f"{SEED} integers {case}")
            source = random_integer_kernel(rng, f"case_{case}")
            with suppress(dw.ParseError, dw.LimitError):  # a constant divisor of 0, or a huge one
                kernel = transformed(rng, parse(source), rng.randint(0, 2))
                kernel.to_c("check")
                yield source, kernel

    outcomes = Counter()
    for source, compiled in compiled_in_batches(islice(kernels(), cases(45)), monkeypatch):
        rng = random.Random(source)
        for draw in range(25):
            arguments = random_arguments(rng)
            # The code for the greatest `k` is in the batch, and then serves every other large one.
            arguments[1] = arguments[1] if draw else -(2**63)
            expected, report = python_outputs(source, arguments), f"{source}\n{arguments}"
            try:
                found = outputs_of(compiled, arguments)
            except dw.DimwiseError as error:
                too_large = isinstance(error, IntegerOverflowError | dw.LimitError)
                assert expected is None or too_large, f"{report}\n{error}"
                outcomes["both raise" if expected is None else "refused"] += 1
            else:
                # An operation that would raise may have been simplified away.
                assert expected in (None, found), f"{report}\n{found}\n{compiled.source}"
                outcomes["only Python raises" if expected is None else "equal"] += 1
    print(dict(outcomes))
    assert outcomes["equal"] > 3 * outcomes["refused"] and outcomes["both raise"], outcomes


@pytest.mark.slow
def test_compiled_code_under_the_sanitizers():
    """The two tests above, in a process where AddressSanitizer knows NumPy's memory."""
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs GCC's AddressSanitizer")
    env = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "CC": "gcc -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
    }
    tests = (test_compiled_code_keeps_the_meaning, test_large_integers_equal_python_or_raise)
    command = [sys.executable, "-m", "pytest", "-qs", *[f"{__file__}::{t.__name__}" for t in tests]]
    assert subprocess.run(command, env=os.environ | env).returncode == 0
