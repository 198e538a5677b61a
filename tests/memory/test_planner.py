import csv
import io
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dimwise.errors import InputError, LimitError, SortError
from dimwise.memory import Buffer, CapacityError, InvalidPlanError, plan, verify
from dimwise.memory.csv_io import COLUMNS, read_table, write_table
from support.lifetimes import (
    GRAPHS,
    fits_somehow,
    load,
    numbered,
    perfect_packing,
    scattered,
    together,
)
from support.scale import SEED, cases

# Never more than 4 bytes are live, yet every plan needs 5.
GAPPED = numbered(
    [(0, 1, 3), (0, 3, 1), (1, 2, 2), (1, 4, 1), (2, 3, 1), (2, 5, 1), (3, 4, 2), (4, 5, 3)]
)


def is_valid(buffers, offsets):
    return all(offsets[b.id] >= 0 and offsets[b.id] % b.alignment == 0 for b in buffers) and all(
        offsets[a.id] + a.size <= offsets[b.id] or offsets[b.id] + b.size <= offsets[a.id]
        for a, b in itertools.combinations(buffers, 2)
        if together(a, b)
    )


def peak(buffers):
    return max(sum(b.size for b in buffers if b.lower <= a.lower < b.upper) for a in buffers)


def small_problem(rng):
    alignments = rng.choice([[1], [2], [4], [1, 2], [1, 2, 4], [2, 3], [1, 1, 1, 4]])
    sizes = rng.choice([[1, 2, 3], [0, 1, 2, 3, 5], [2, 4], [1, 4, 6]])
    starts = [rng.randint(-2, 3) for _ in range(rng.randint(1, 7))]
    return numbered(
        (t, t + rng.randint(0, 4), rng.choice(sizes), rng.choice(alignments)) for t in starts
    )


@pytest.mark.fuzz
def test_small_plans_match_exhaustive_search():
    rng = random.Random(SEED)
    for _ in range(cases(800)):
        buffers = small_problem(rng)
        result = plan(buffers)
        assert is_valid(buffers, result.offsets), buffers
        assert result.size == max(result.offsets[b.id] + b.size for b in buffers), buffers
        assert peak(buffers) <= result.lower_bound <= result.size, buffers
        assert result.optimal, buffers
        assert plan(buffers, capacity=result.size).size == result.size, buffers
        if result.size:
            assert not fits_somehow(buffers, result.size - 1), buffers
            with pytest.raises(CapacityError) as caught:
                plan(buffers, capacity=result.size - 1)
            assert caught.value.impossible, buffers


@pytest.mark.fuzz
def test_a_known_packing_is_never_called_impossible():
    rng = random.Random(SEED)
    searched = 0
    for _ in range(cases(400)):
        height = rng.choice([8, 20, 100])
        buffers = perfect_packing(rng, rng.randint(8, 45), height)
        buffers = [b for b in buffers if rng.random() < 0.95]
        searched += plan(buffers, budget=0).size > height
        try:
            assert is_valid(buffers, plan(buffers, capacity=height, budget=10**6).offsets), buffers
        except CapacityError as error:
            assert not error.impossible, buffers
    assert searched >= cases(400) // 10


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_real_graphs_reach_their_peak(path):
    buffers = load(path)
    result = plan(buffers, alignment=16, budget=30_000_000)
    assert (result.size, result.lower_bound, result.optimal) == (peak(buffers), peak(buffers), True)
    assert is_valid(buffers, result.offsets)
    assert sum(b.size for b in result.peak()) == result.size


def test_the_optimum_can_lie_above_the_peak():
    result = plan(GAPPED)
    assert (result.lower_bound, result.size, result.optimal) == (4, 5, True)
    assert not plan(GAPPED, budget=0).optimal


def test_a_crowded_moment_proves_a_long_period_impossible():
    chain = [Buffer(f"link {t}", t, t + 2, 1) for t in range(max(b.upper for b in GAPPED) - 1, 700)]
    doubled = [Buffer(b.id, b.lower, b.upper, 4 * b.size) for b in GAPPED]
    result = plan([*doubled, *chain])
    assert (result.size, result.optimal) == (20, True)


def test_a_crowded_moment_that_resists_proves_nothing():
    packed = hard()
    chain = [Buffer(f"link {t}", t, t + 2, 1) for t in range(1200)]
    bound = plan([*packed, *chain], budget=0).lower_bound
    with pytest.raises(CapacityError, match="not found"):
        plan([*packed, *chain], capacity=bound, budget=12_000_000)


def test_a_long_period_keeps_mixed_alignments():
    buffers = load(next(path for path in GRAPHS if path.stem == "llama_kv_12_layers"))
    buffers = [Buffer(b.id, b.lower, b.upper, b.size, 16 << b.lower % 3) for b in buffers]
    result = plan(buffers, budget=15_000_000)
    assert is_valid(buffers, result.offsets)
    assert result.size < plan(buffers, budget=0).size


@pytest.mark.parametrize(
    ("capacity", "budget", "impossible", "words"),
    [
        (3, 0, True, "impossible: 4 bytes are needed at one time"),
        (4, 10**6, True, "impossible: the search ruled out"),
        (4, 0, False, "not found in 0 steps"),
    ],
)
def test_a_missed_capacity_says_why(capacity, budget, impossible, words):
    with pytest.raises(CapacityError, match=words) as caught:
        plan(GAPPED, capacity=capacity, budget=budget)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.impossible is impossible
    assert is_valid(GAPPED, error.best.offsets)


def test_a_lifetime_excludes_its_upper_end():
    assert plan(numbered([(0, 2, 8), (2, 4, 8)])).size == 8
    assert plan(numbered([(0, 3, 8), (2, 4, 8)])).size == 16


def test_buffers_that_take_no_room():
    assert (plan([]).size, plan([], capacity=0).optimal, plan([]).peak()) == (0, True, [])
    result = plan(numbered([(0, 9, 0), (0, 9, 5), (3, 3, 7)]))
    assert (result.offsets, result.size) == ({0: 0, 1: 0, 2: 0}, 7)


def test_the_topmost_buffer_needs_no_padding():
    result = plan(numbered([(0, 1, 65), (0, 1, 60)]), alignment=64)
    assert (result.offsets, result.size, result.lower_bound) == ({0: 64, 1: 0}, 129, 129)


def test_both_alignments_hold():
    result = plan(numbered([(0, 1, 1, 3), (0, 1, 1, 3)]), alignment=4)
    assert sorted(result.offsets.values()) == [0, 12]


@pytest.mark.parametrize("scale", [2**31 - 1, 2**53 + 1, 2**62])
def test_large_numbers_stay_exact(scale):
    buffers = [Buffer(b.id, b.lower * scale**2, b.upper * scale**2, b.size * scale) for b in GAPPED]
    assert plan(buffers).size == 5 * scale


def test_many_buffers_that_nearly_all_overlap():
    buffers = scattered(random.Random(0), 7000, 14000)
    result = plan(buffers)
    assert verify(buffers, result.offsets) == result.size < 1.05 * result.lower_bound


def test_deep_nests():
    assert plan(numbered((t, 4000 - t, 1) for t in range(2000))).size == 2000
    rows = [row for t in range(300) for row in ((2 * t, 1200 - t, 2), (2 * t + 1, 2 * t + 2, 3))]
    assert plan(numbered(rows)).size == 603


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Buffer("a", 2, 1, 8), InputError, "'a' ends before it starts"),
        (lambda: Buffer("a", 0, 1, -8), InputError, "negative"),
        (lambda: Buffer("a", 0, 1, 2**64 + 1), LimitError, "limit"),
        (lambda: Buffer("a", 0, 1.5, 8), SortError, "upper of buffer 'a'"),
        (lambda: Buffer("a", 0, 1, 8, 0), InputError, "alignment"),
        (lambda: plan([Buffer("a", 0, 1, 8.0)]), SortError, "size of buffer 'a'"),
        (lambda: plan([Buffer("a", 0, 1, 8)] * 2), InputError, "id 'a'"),
        (lambda: plan([("a", 0, 1, 8)]), SortError, "expected a Buffer"),
        (lambda: plan([], alignment=0), InputError, "alignment"),
        (lambda: plan([], capacity=-1), InputError, "capacity"),
        (lambda: plan([], budget=-1), InputError, "budget"),
    ],
)
def test_bad_input(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.fuzz
def test_the_verifier_agrees_with_comparing_all_pairs():
    rng = random.Random(SEED)
    for _ in range(cases(3000)):
        buffers = small_problem(rng)
        offsets = {b.id: rng.randint(0, 6) * b.alignment for b in buffers}
        if is_valid(buffers, offsets):
            assert verify(buffers, offsets) == max(offsets[b.id] + b.size for b in buffers)
        else:
            with pytest.raises(InvalidPlanError, match="share byte"):
                verify(buffers, offsets)


@pytest.mark.parametrize(
    ("offsets", "words"),
    [({}, "no offset"), ({0: -4}, "negative"), ({0: 2}, "multiple of 4"), ({0: 4}, "capacity")],
)
def test_the_verifier_names_the_fault(offsets, words):
    with pytest.raises(InvalidPlanError, match=words):
        verify([Buffer(0, 0, 1, 8, 4)], offsets, capacity=11)


def hard():
    return scattered(random.Random(1), 300, 100)


def test_progress_is_reported():
    reports = []
    result = plan(hard(), budget=5_000_000, progress=lambda *report: reports.append(report))
    steps, sizes = zip(*reports)
    assert 0 < steps[0] < steps[-1] <= 5_000_000
    assert sizes[0] >= sizes[-1] >= result.size


def test_ctrl_c_stops_a_search():
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            plan(hard(), budget=10**10)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert plan(GAPPED).size == 5


def test_threads_get_the_same_plan():
    buffers = perfect_packing(random.Random(2), 60, 100)
    with ThreadPoolExecutor(8) as pool:
        plans = list(pool.map(lambda _: plan(buffers, budget=500_000), range(8)))
    assert plans == [plan(buffers, budget=500_000)] * 8


def test_the_hash_seed_changes_nothing():
    path = next(path for path in GRAPHS if path.stem == "llama_kv")
    command = [sys.executable, "-m", "dimwise", "plan", path]
    outputs = {
        subprocess.run(
            command, env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True, check=True
        ).stdout
        for seed in "12"
    }
    assert len(outputs) == 1


def test_a_buffer_that_is_never_live_is_no_part_of_the_bound():
    buffers = [Buffer("a", 0, 2, 8), Buffer("never", 1, 1, 1000)]
    result = plan(buffers)
    assert (result.lower_bound, result.size, result.optimal) == (8, 1000, True)
    with pytest.raises(CapacityError, match="never live"):
        plan(buffers, capacity=500)


@pytest.mark.parametrize("name", ["a\r=1+1", "a\n=1", "a;=1", "a\t=1", 'a,"b', "a\x0c=1"])
def test_any_id_is_one_cell(name):
    given, out = io.StringIO(newline=""), io.StringIO(newline="")
    csv.writer(given, quoting=csv.QUOTE_ALL).writerows([COLUMNS, [name, 0, 1, 8]])
    table = read_table(given.getvalue().encode(), "table")
    write_table(table, plan(table.buffers), out)
    assert read_table(out.getvalue().encode(), "plan").buffers == table.buffers
    for delimiter in ",;\t":
        rows = list(csv.reader(io.StringIO(out.getvalue(), newline=""), delimiter=delimiter))
        assert len(rows) == 2 and not any(cell.startswith("=") for cell in rows[1])
