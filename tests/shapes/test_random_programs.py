"""Random programs run on plain integers and traced: the guards must admit just the traced path."""

import itertools
import math
import pickle
import random
from contextlib import suppress

import pytest

import dimwise as dw
from dimwise.shapes.domain import requirements
from support.scale import SEED, cases

NAMES = "abc"
LOOKUPS = [
    "{} in {{0, 2, 4}}",
    "len({{{}, {}, {}}})",
    "{{{}: 'x', 1: 'y'}}.get({})",
    "f'{{{}:3d}}'",
]
RISKS = [
    *("{} // {}", "{} % {}", "{0} * {1} // {1}", "0 // {1}", "dw.ceil_div({}, {})"),
    *("divmod({}, {})[0]", "math.floor({} / {})", "{} >> dw.min({}, 3)"),
    *("math.floor(dw.sqrt({}))", "math.ceil(dw.log2({}))"),
]


def number(rng, names, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(names) if rng.random() < 0.75 else f"({rng.randint(-3, 6)})"
    x, y = number(rng, names, depth - 1), number(rng, names, depth - 1)
    k = rng.choice([2, 2, 3, 4, -2])
    return rng.choice(
        [f"({x} {sign} {y})" for sign in ("+", "+", "-", "*", "//", "%")]
        + [f"({x} // {k})", f"({x} % {k})", f"dw.min({x}, {y})", f"dw.max({x}, {y})", f"abs({x})"]
        + [f"dw.where({x} > {y}, {x}, {k})", f"math.ceil({x} / {k})", f"round({x} * 0.3)"]
    )


def claim(rng, names):
    if rng.random() < 0.15:
        return f"({claim(rng, names)} {rng.choice('&|')} {claim(rng, names)})"
    sign = rng.choice(["<", "<=", ">", ">=", "==", "!="])
    return f"({number(rng, names, 2)} {sign} {number(rng, names, 1)})"


def program(rng, with_data):
    """Each branch feeds a later value. `u` is data, and is only checked or asked about safely."""
    names = list(NAMES)
    lines = ["def run(a, b, c, u, check, hoist):", "path = []"]
    for step in range(rng.randint(1, 6)):
        roll = rng.random()
        if roll < 0.08:
            lines.append(f"path.append(int({number(rng, names, 2)}))")
        elif roll > 0.85:
            x, y, z = (number(rng, names, 1) for _ in range(3))
            lines.append(f"path.append({rng.choice(LOOKUPS).format(x, y, z)})")
        elif roll > 0.7:
            x, y = number(rng, names, 1), number(rng, names, 1)
            lines += ["try:", f"    v{step} = {rng.choice(RISKS).format(x, y)}"]
            lines += ["    path.append('fine')", "except (ZeroDivisionError, ValueError) as error:"]
            lines += [f"    v{step} = -1", "    path.append(isinstance(error, ZeroDivisionError))"]
            names.append(f"v{step}")
        elif with_data and roll < 0.4:
            lines.append(f"check({claim(rng, [*names, 'u', 'u', 'u'])})")
        elif with_data and roll < 0.55:
            lines.append(f"check(u {rng.choice(['==', '==', '<='])} {number(rng, names, 1)})")
            lines.append(f"path.append(bool({claim(rng, [*names, 'u'])}))")
        else:
            lines.append(f"path.append(bool({claim(rng, names)}))")
            x, y = number(rng, names, 1), number(rng, names, 1)
            lines.append(f"v{step} = hoist({x}) if path[-1] else {y}")
            names.append(f"v{step}")
    source = "\n    ".join([*lines, "return path"])
    namespace = {"dw": dw, "math": math}
    exec(source, namespace)
    return source, namespace["run"]


class Failed(Exception):
    pass


def plain_check(holds):
    if not holds:
        raise Failed


def path_at(run, point):
    """The path, or how the program fails."""
    try:
        return run(*point, plain_check, int)
    except Failed:
        return "failed"
    except ZeroDivisionError:
        return "raised"


def holds(conditions, point):
    with suppress(ZeroDivisionError):
        return all(item.expr.evaluate(dict(zip(NAMES + "u", point))) for item in conditions)
    return False


@pytest.mark.fuzz
@pytest.mark.parametrize("with_data", [False, True])
def test_guards_admit_exactly_the_traced_path(with_data):
    traced = 0
    for case in range(cases(150)):
        rng = random.Random(f"{SEED} {with_data} {case}")
        source, run = program(rng, with_data)
        centre = rng.choice([0, 0, 0, 2, -3, 2**31 - 2, 2**53 - 2, 2**63 - 2])
        spans = [range(centre, centre + 5), range(-2, 3), range(5), range(4 if with_data else 1)]
        hints = [rng.choice(span) for span in spans]
        for _ in range(20):
            if not isinstance(path_at(run, hints), list):
                hints = [rng.choice(span) for span in spans]
        expected = path_at(run, hints)
        if not isinstance(expected, list):
            continue
        env = dw.ShapeEnv()
        closed = rng.random() < 0.5
        values = [
            env.size(name, hint, min=span[0], max=span[-1] if closed else None)
            for name, hint, span in zip(NAMES, hints, spans)
        ]
        try:
            path = run(*values, env.unbacked("u", min=0), env.check, env.precompute)
        except dw.DataDependentError:
            assert with_data
            continue
        traced += 1
        assert path == expected, (source, hints)
        if case % 5 == 0:
            env = pickle.loads(pickle.dumps(env))
        admits, asserts = env.compile_guards(), env.runtime_asserts
        assert not admits(centre - 1, *hints[1:3])
        for point in itertools.product(*spans):
            taken = path_at(run, point)
            admitted = admits(*point[:3]) and holds(asserts, point)
            # A look-up fixes its keys, and a handler the operation that failed.
            if admitted or not any(word in source for word in ("{", "try")):
                assert admitted == (taken == path), (source, hints, point, env.guards, asserts)
        assert admits(*hints[:3]), (source, hints)
        if case % 5 == 1:
            assert_irredundant(env, spans, closed)
    assert traced >= cases(150) // 4


def assert_irredundant(env, spans, closed):
    guards = [guard.expr for guard in env.guards]
    for index, guard in enumerate(guards):
        ctx = dw.Context()
        for name, span in zip(NAMES, spans):
            ctx.declare(env.symbols[name].expr, span[0], span[-1] if closed else None)
        others = guards[:index] + guards[index + 1 :]
        if not any(map(requirements, guards)):  # else some are kept to protect
            with ctx.assuming(*others):
                assert not ctx.proves(guard), guards
