"""What each transformation produces, and what it refuses."""

import copy
import pickle
import re
import textwrap
from importlib import import_module

import numpy as np
import pytest

from dimwise.loops import TransformError, parse
from support.kernels import as_python

SCALE_T = """
def scale_t(n: size, m: size, x: f32[n, m], out: f32[m, n]):
    t = empty((n * m,), f32)
    for p in range(n * m):
        t[p] = x[p // m, p % m] * 2
    for j in range(m):
        for i in range(n):
            out[j, i] = t[i * m + j] + 1
"""
PARAMS = "n: size, m: size, x: f32[n], y: f32[n], a: f32[n, n], b: f32[n, n], k: i64[n]"


def read(body, params=PARAMS):
    return parse(f"def f({params}):\n" + textwrap.indent(textwrap.dedent(body), "    "))


def assert_body(kernel, expected):
    body = textwrap.dedent(str(kernel).partition("\n")[2])
    assert body.strip() == textwrap.dedent(expected).strip()


def refusal(step, *args):
    with pytest.raises(TransformError) as caught:
        step(*args)
    return caught.value


def test_the_example_becomes_one_plain_nest():
    assert_body(
        parse(SCALE_T).optimize(),
        """
        for j in range(m):  # parallel
            for i in range(n):  # vector
                out[j, i] = x[i, j] * 2 + 1
        """,
    )


def test_a_flat_loop_loses_its_divisions():
    body = "for p in range(n * m):\n    out[p] = x[p // m, p % m]"
    expected = """
        for p_outer in range(n):  # parallel
            for p_inner in range(m):  # vector
                out[p_inner + m*p_outer] = x[p_outer, p_inner]
    """
    assert_body(read(body, "n: size, m: size, x: f32[n, m], out: f32[n * m]").optimize(), expected)
    signed = read("for p in range(n * m):\n    k[0] += p // m", "n: int, m: int, k: i64[1]")
    assert signed.optimize().loops == ["p"]


def test_transformations_leave_the_original_alone():
    kernel = parse(SCALE_T)
    text = str(kernel)
    kernel.inline("t"), kernel.split("p", 4), kernel.parallel("j"), kernel.optimize()
    assert str(kernel) == text
    assert str(pickle.loads(pickle.dumps(kernel))) == str(copy.deepcopy(kernel)) == text


def test_optimize_says_what_it_refused_and_why():
    kernel = read("""
        t = empty(n, f32)
        for i in range(n):
            x[i] = x[i] * 2
            t[i] = exp(x[i])
        for j in range(n):
            y[j] = x[n - 1 - j] + t[j] * t[j // 2]
        for p in range(1, n):
            for q in range(n - 1):
                a[q, p] = a[q + 1, p - 1]
    """)
    refusals = []
    assert str(kernel.optimize(on_refusal=refusals.append)) == str(kernel.optimize())
    by_action = {str(error).partition(":")[0]: error for error in refusals}
    assert "each of its 2 reads" in str(by_action["will not inline t"])
    for action in ("fuse the loops over i and j", "reorder the loops as q, p"):
        assert by_action[f"cannot {action}"].collision
    assert by_action["cannot mark the loop over p independent"].collision.first.access
    assert "cannot shrink t" in by_action


@pytest.mark.parametrize(
    ("module", "step"),
    [
        ("dead_store_elimination", lambda k: k.simplify()),
        ("distribute", lambda k: k.distribute("i")),
        ("flatten", lambda k: k.flatten("i", "j")),
        ("fuse", lambda k: k.fuse("i", "j")),
        ("inline", lambda k: k.inline("t")),
        ("parallelize", lambda k: k.parallel("i")),
        ("partition", lambda k: k.split_at("i")),
        ("reorder", lambda k: k.reorder("j", "i")),
        ("array_contraction", lambda k: k.shrink("t")),
        ("simplify", lambda k: k.simplify()),
        ("split", lambda k: k.split("i", 4)),
        ("tile", lambda k: k.tile(["i", "j"], [8, 8])),
        ("unroll", lambda k: k.unroll("i")),
    ],
)
def test_a_docstring_shows_what_its_transformation_does(module, step):
    doc = import_module(f"dimwise.loops.transforms.{module}").__doc__
    before, after = re.findall(r"::\n\n((?:    .*\n)+)", doc)
    shape = "n, m" if re.search(r"\[\w, \w\]", before) else "n"
    arrays = ", ".join(f"{name}: f32[{shape}]" for name in ("x", "y", "out"))
    assert_body(step(read(before, f"n: size, m: size, {arrays}")), after)


CONCATENATIONS = [
    """
    for i in range(n + m + c):
        if i < n:
            out[i] = x[i]
        elif i < n + m:
            out[i] = y[i - n]
        else:
            out[i] = z[i - n - m]
    """,
    """
    for i in range(n + m + c):
        out[i] = z[i - n - m] if i >= n + m else y[i - n] if i >= n else x[i]
    """,
    """
    t = empty((n + m + c,), f32)
    for i in range(n):
        t[i] = x[i]
    for i in range(m):
        t[n + i] = y[i]
    for i in range(c):
        t[n + m + i] = z[i]
    for i in range(n + m + c):
        out[i] = t[i]
    """,
]


@pytest.mark.parametrize("body", CONCATENATIONS)
def test_a_concatenation_has_no_conditional_left(body):
    params = "n: size, m: size, c: size, x: f32[n], y: f32[m], z: f32[c], out: f32[n + m + c]"
    assert_body(
        read(body, params).optimize(),
        """
        for i in range(n):  # parallel, vector
            out[i] = x[i]
        for i in range(n, m + n):  # parallel, vector
            out[i] = y[i - n]
        for i in range(m + n, c + m + n):  # parallel, vector
            out[i] = z[i - m - n]
        """,
    )


class TestBugsOfNNC:
    def test_fusing_no_loops_changes_nothing(self):
        kernel = read("for i in range(0):\n    x[i] = 1").simplify()
        assert kernel.loops == []
        assert kernel.fuse(kernel.loops) is kernel and kernel.fuse() is kernel
        assert_body(kernel.optimize(), "pass")

    def test_inlining_a_buffer_that_simplification_removed(self):
        kernel = read("""
            t = empty((n,), f32)
            for i in range(n):
                t[i] = x[i]
            for i in range(n):
                y[i] = t[i] if i >= n else x[i]
        """)
        assert "there is no temporary 't'" in str(refusal(kernel.simplify().inline, "t"))
        assert kernel.optimize().temporaries == kernel.inline("t").temporaries == []

    @pytest.mark.parametrize("stride", [0, 1, 7, "m * n"])
    def test_a_dimension_of_size_1_takes_any_stride(self, stride):
        kernel = read(
            "for i in range(n):\n for u in range(1):\n  for j in range(m):\n"
            "   out[i, u, j] = x[i, u, j] + 1",
            "n: size, m: size, x: f32[n, 1, m], out: f32[n, 1, m]",
        )
        optimized = kernel.optimize(strides={"out": (1, stride, "n")})
        assert optimized.loops == ["j", "i"]
        run = optimized.compile()
        for n, m in [(3, 4), (1, 4), (3, 1), (0, 2)]:
            x = np.arange(n * m, dtype=np.float32).reshape(n, 1, m)
            for out in run.empty("out", n=n, m=m), np.empty((n, 1, m), np.float32, order="F"):
                run(x, out)
                assert (out == x + 1).all()


class TestSimplify:
    def test_indices_conditions_and_short_loops(self):
        kernel = read("""
            for i in range(n):
                for j in range(1):
                    for p in range(i - n):
                        x[p] = 0
                    if i + j >= n:
                        x[0] = 0
                    elif i < 3:
                        x[(i + j) % n] = y[i // 4] if i < 5 else 1
        """)
        assert_body(kernel.simplify(), "for i in range(n):\n    if i <= 2:\n        x[i] = y[0]")

    def test_a_loop_that_may_not_run_keeps_its_condition(self):
        kernel = read("for i in range(min(n, 1)):\n    x[i] = 1")
        assert_body(kernel.simplify(), "if n >= 1:\n    x[0] = 1")

    def test_dead_stores_and_temporaries(self):
        kernel = read("""
            t = zeros((n,), f32)
            for i in range(n):
                t[i] += x[i]
                y[i] = 0
            for i in range(n):
                y[n - 1 - i] = x[i]
                x[i] = x[i]
        """)
        assert_body(kernel.simplify(), "for i in range(n):\n    y[n - i - 1] = x[i]")

    @pytest.mark.parametrize(
        "later",
        [
            "for i in range(1, n):\n    y[i] = 1",
            "for i in range(n):\n    y[i] += 1",
            "for i in range(n):\n    y[k[i]] = 1",
            "for i in range(n):\n    y[i // 2] = 1",
            "for i in range(n):\n    if x[i] > 0:\n        y[i] = 1",
            "for i in range(n):\n    for j in range(m):\n        y[i] = 1",
        ],
    )
    def test_a_store_that_may_survive_stays(self, later):
        assert "y[i] = 7" in str(read(f"for i in range(n):\n    y[i] = 7\n{later}").simplify())

    def test_float_arithmetic_stays_as_written(self):
        body = (
            "for i in range(n):\n    y[i] = (x[i] + 1.0 + 2.0 - x[i]) * 1 + 0 * (x[i] + (y[i] + 0))"
        )
        assert_body(read(body).simplify(), body)


class TestFuse:
    def test_a_mirrored_read_of_an_update_is_refused_with_a_witness(self):
        kernel = read("""
            for i in range(n):
                x[i] = x[i] * 2
            for j in range(n):
                y[j] = x[n - 1 - j]
        """)
        error = refusal(kernel.fuse, "i", "j")
        write, load, n = error.collision.first, error.collision.second, error.collision.sizes["n"]
        i, j = write.iteration["i"], load.iteration["j"]
        assert (write.access, write.writes, load.access) == ("x[i]", True, "x[n - j - 1]")
        assert 0 <= j < i < n and error.collision.element == (i,) == (n - 1 - j,)
        assert f"the write of x[i] at i = {i} and the read of x[n - j - 1] at j = {j}" in str(error)
        assert len(kernel.optimize().loops) == 2

    def test_a_transposed_read_of_an_update_is_refused(self):
        kernel = read("""
            for i in range(n):
                for j in range(n):
                    a[i, j] += 1
            for i in range(n):
                for j in range(n):
                    b[i, j] = a[j, i]
        """)
        collision = refusal(kernel.fuse, "i#0", "i#1").collision
        first, second = collision.first.iteration, collision.second.iteration
        assert (first["i"], first["j"]) == (second["j"], second["i"]) and second["i"] < first["i"]

    def test_an_indirect_read_cannot_be_proved(self):
        kernel = read("for i in range(n):\n    x[i] = 1\nfor j in range(n):\n    y[j] = x[k[j]]")
        error = refusal(kernel.fuse, "i", "j")
        assert error.collision is None and "could not prove" in str(error)

    def test_ranges_are_aligned_and_inner_variables_are_not_captured(self):
        kernel = read("""
            for i in range(n - 1):
                x[i] = 1
            for j in range(1, n):
                for i in range(n):
                    a[j, i] = x[j - 1]
        """)
        expected = """
            for i in range(n - 1):
                x[i] = 1
                for i_2 in range(n):
                    a[i + 1, i_2] = x[i]
        """
        assert_body(kernel.fuse("i#0", "j"), expected)

    def test_other_refusals(self):
        kernel = read("""
            for i in range(n):
                x[i] = 1
            for p in range(m):
                y[0] = x[0]
            for j in range(n):
                x[j] = y[j]
        """)
        assert "they differ at" in str(refusal(kernel.fuse, "i", "p"))
        assert "statements between" in str(refusal(kernel.fuse, "i", "j"))
        assert "itself" in str(refusal(kernel.fuse, "i", "i"))
        assert "the loops are: i, p, j" in str(refusal(kernel.fuse, "i", "q"))

    def test_a_mark_that_no_longer_holds_is_dropped(self):
        kernel = read("""
            for i in range(n):  # parallel
                x[i] = 1
            for j in range(n):  # parallel
                y[j] = x[j // 2]
        """)
        assert "parallel" not in str(kernel.fuse("i", "j"))
        kernel = read("""
            t = empty((n,), f32)
            for i in range(n - 1):
                t[i] = x[i + 1]
            for j in range(n - 1):  # parallel
                x[j] = t[j]
        """)
        assert_body(kernel.inline("t"), "for j in range(n - 1):\n    x[j] = x[j + 1]")


class TestInline:
    @pytest.mark.parametrize(
        ("producer", "consumer", "reason"),
        [
            ("t[i] = x[i]", "x[i] = t[n - 1 - i]", "collide in x"),
            ("t[i] = x[i]; x[i] = 0", "y[i] = t[i]", "collide in x"),
            ("t[i // 2] = x[i]", "y[i] = t[i // 2]", "collide in t"),
            ("t[i] = x[i]; t[n - 1 - i] = 0", "y[i] = t[i]", "collide in t"),
            ("t[i] += x[i]", "y[i] = t[i]", "reduction"),
            ("t[k[i]] = x[i]", "y[i] = t[i]", "from data"),
            ("t[i] = x[k[i]]", "y[i] = t[i]", "from data"),
            ("t[i] = x[i]", "y[i] = t[i + 1]", "not written, at i = "),
            ("s = x[i]; t[i] = s", "y[i] = t[i]", "local to its loop"),
            ("t[i] = x[i]; y[i] = t[i]", "pass", "shrink it first"),
            ("pass", "y[i] = t[i]", "nothing writes it"),
        ],
    )
    def test_refusals(self, producer, consumer, reason):
        body = f"t = empty(n, f32)\nfor i in range(n): {producer}\nfor i in range(n): {consumer}"
        assert reason in str(refusal(read(body).inline, "t"))

    def test_the_rounding_of_the_temporary_is_kept(self):
        body = "t = empty(n, i32)\nfor i in range(n): t[i] = x[i]\nfor i in range(n): x[i] = t[i]"
        assert_body(read(body).inline("t"), "for i in range(n):\n    x[i] = i32(int(x[i]))")

    def test_a_producer_that_was_split_or_flattened(self):
        kernel = parse(SCALE_T).split("p", 4, mask=True).inline("t")
        assert kernel.temporaries == []
        x, out = np.arange(6, dtype=np.float32).reshape(2, 3), np.empty((3, 2), np.float32)
        as_python(kernel.to_python(), bare=True)(2, 3, x, out)
        assert (out == x.T * 2 + 1).all()

    def test_costly_values_are_not_computed_twice(self):
        kernel = read("""
            t = empty(n, f32)
            for i in range(n):
                t[i] = exp(x[i])
            for i in range(n):
                y[i] = t[i] * t[i]
        """)
        expected = "for i in range(n):  # parallel, vector\n    t = exp(x[i])\n    y[i] = t * t"
        assert_body(kernel.optimize(), expected)


class TestNests:
    WAVE = "for i in range(1, n):\n    for j in range(n - 1):\n        a[i, j] = a[i - 1, j + 1]"

    def test_a_skewed_dependence_forbids_reordering_and_tiling(self):
        kernel = read(self.WAVE)
        for error in refusal(kernel.reorder, "j", "i"), refusal(kernel.tile, ["i", "j"], [2, 2]):
            first, second = error.collision.first.iteration, error.collision.second.iteration
            assert (second["i"], second["j"]) == (first["i"] + 1, first["j"] - 1)
        assert refusal(kernel.parallel, "i").collision
        assert "# vector" in str(kernel.vector("j"))
        assert kernel.tile(["i", "j"], [1, 2]).loops == ["i_tile", "j_tile", "i", "j"]

    def test_only_exact_reductions_are_reordered(self):
        nest = "for i in range(n):\n    for j in range(n):\n        "
        assert refusal(read(nest + "x[0] += a[i, j]").reorder, "j", "i").collision
        assert refusal(read(nest + "k[0] += k[0] * j").reorder, "j", "i").collision
        counting = read(nest + "k[0] += i * j")
        assert counting.reorder("j", "i").loops == ["j", "i"]
        assert refusal(counting.parallel, "i").collision

    def test_ranges_that_cannot_move(self):
        triangle = read("for i in range(n):\n    for j in range(i):\n        a[i, j] = 0")
        assert "depends on i" in str(refusal(triangle.reorder, "j", "i"))
        assert "depends on i" in str(refusal(triangle.flatten, "i", "j"))
        divided = read("for i in range(m):\n    for j in range(n // m):\n        x[j] = 0")
        assert "divides by no zero" in str(refusal(divided.flatten, "i", "j"))
        assert "is positive" in str(refusal(divided.split, "i", "n"))
        assert "is positive" in str(refusal(divided.split, "i", 0))

    def test_flattening_two_negative_extents_gives_no_iterations(self):
        body = "for i in range(n - 3):\n    for j in range(m - 3):\n        k[0] += 1"
        k = np.zeros(1, np.int64)
        as_python(str(read(body, "n: size, m: size, k: i64[1]").flatten("i", "j")))(1, 1, k)
        assert k[0] == 0

    def test_split_with_a_tail_a_mask_or_neither(self):
        body = "for i in range(n):\n    x[i] = 1"
        expected = """
            for i_outer in range(n//4):
                for i_inner in range(4):
                    x[i_inner + 4*i_outer] = 1
            for i_tail in range(4*(n//4), n):
                x[i_tail] = 1
        """
        assert_body(read(body).split("i", 4), expected)
        assert "if i_inner + 4*i_outer < n:" in str(read(body).split("i", 4, mask=True))
        assert read("assert n % 8 == 0\n" + body).split("i", 4).loops == ["i_outer", "i_inner"]

    def test_unroll(self):
        kernel = read("for i in range(2):\n    s = x[i]\n    if i > 0:\n        y[n // i - 1] = s")
        assert_body(kernel.unroll("i"), "s = x[0]\ns_2 = x[1]\ny[n - 1] = s_2")
        assert "not a constant" in str(refusal(read("for i in range(n): x[i] = 0").unroll, "i"))
        assert "more than" in str(refusal(read("for i in range(10**12): x[0] = 0").unroll, "i"))

    def test_distribute(self):
        kernel = read("for i in range(1, n):\n    x[i] = y[i - 1]\n    y[i] = 1")
        assert refusal(kernel.distribute, "i").collision.element is not None
        kernel = read("for i in range(1, n):\n    s = y[i]\n    x[i] = s\n    y[i] = x[i - 1]")
        assert kernel.distribute("i").loops == ["i#0", "i#1"]
        assert "s is local" in str(refusal(kernel.distribute, "i", 1))

    @pytest.mark.parametrize(
        "body", ["x[i // s % n] += 1", "x[i // s] += 1", "x[i // s] = x[0]", "x[n // s] += 1"]
    )
    def test_a_witness_never_divides_by_zero(self, body):
        kernel = read(f"for i in range(n):\n    {body}", "n: size, s: int, x: f64[n]")
        collision = refusal(kernel.parallel, "i").collision
        assert collision is None or collision.sizes["s"] != 0

    def test_a_wrong_mark_in_the_source_is_refused(self):
        assert refusal(read, "for i in range(1, n):  # vector\n    x[i] = x[i - 1]").collision


class TestShrink:
    def test_a_row_and_a_window(self):
        kernel = read("""
            t = empty((n * n,), f32)
            for i in range(n):
                for j in range(n):
                    t[i * n + j] = a[i, j]
                for j in range(n):
                    b[i, j] = t[i * n + n - 1 - j]
        """)
        expected = """
            for i in range(n):
                t = empty((n,), f32)
                for j in range(n):
                    t[j] = a[i, j]
                for j in range(n):
                    b[i, j] = t[n - j - 1]
        """
        assert_body(kernel.shrink("t"), expected)

    def test_scratch_space_that_each_iteration_refills_becomes_its_own(self):
        kernel = read("""
            t = empty((n,), f32)
            for i in range(n):
                for j in range(n):
                    t[j] = exp(a[i, j])
                for j in range(n):
                    b[i, j] = t[j] / t[0]
        """)
        assert "for i in range(n):  # parallel\n        t = empty" in str(kernel.optimize())

    def test_a_value_from_an_earlier_iteration_is_needed(self):
        body = "t = empty(n, f32)\nfor i in range(n):\n    t[i] = x[i]\n    y[i] = t[i // 2]"
        assert refusal(read(body).shrink, "t").collision

    def test_an_overrun_is_not_hidden(self):
        body = "t = empty(m, f32)\nfor i in range(n):\n    t[i] = x[i]\n    y[i] = t[i]"
        assert "in range" in str(refusal(read(body).shrink, "t"))


class TestPreconditions:
    """Each of these goes wrong if one condition of a transformation is dropped."""

    def test_the_later_of_two_stores_is_inlined(self):
        kernel = read("""
            t = zeros(n, f32)
            for i in range(n // 2):
                t[2 * i] = x[i]
            for i in range(n):
                y[i] = t[i]
        """)
        x, y = np.arange(1, 6, dtype=np.float32), np.empty(5, np.float32)
        as_python(str(kernel.inline("t")))(5, 0, x, y, None, None, None)
        assert y.tolist() == [1, 0, 2, 0, 0]

    def test_equal_indices_may_still_collide_through_an_inner_loop(self):
        body = "for i in range(n // 2):\n    for j in range(n // 2):\n        x[i + j] = i"
        assert refusal(read(body).parallel, "i").collision

    def test_fusion_compares_iterations_and_not_variables(self):
        body = "for i in range(n - 1):\n    x[i] = 1\nfor j in range(1, n):\n    y[j] = x[j]"
        assert refusal(read(body).fuse, "i", "j").collision

    def test_different_reductions_do_not_commute(self):
        body = "for i in range(n):\n    k[0] += 1\nfor j in range(n):\n    k[0] *= 2"
        assert refusal(read(body).fuse, "i", "j").collision

    def test_a_store_that_is_read_before_it_is_overwritten_stays(self):
        body = "x[0] = 1\ny[0] = x[0]\nx[0] = 2\ny[1] = 0\ny[1] = 3"
        assert_body(read(body).simplify(), body.replace("y[1] = 0\n", ""))

    def test_a_cut_outside_the_range_adds_no_iterations(self):
        kernel = read("for i in range(2, 5):\n    k[0] += 1", "n: size, k: i64[1]")
        for n in range(8):
            k = np.zeros(1, np.int64)
            as_python(str(kernel.split_at("i", "n")))(n, k)
            assert k[0] == 3

    def test_a_guarded_division_is_not_hoisted_into_a_range(self):
        body = "for i in range(n):\n    if x[i] > 0:\n        if i < n // m:\n            x[i] = 0"
        assert "known before the loop" in str(refusal(read(body).split_at, "i"))

    def test_a_value_that_is_read_before_it_is_refilled_is_shared(self):
        body = "t = empty(1, f32)\nfor i in range(n):\n    y[i] = t[0] if i else 0\n    t[0] = x[i]"
        assert read(body).shrink("t").to_python().count("        t = x[i]") == 1
        assert "parallel" not in str(read(body).optimize())
