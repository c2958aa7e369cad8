"""The compiled attention kernel against the definition in float64."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from reference import fenced

from fusecli.backends.base import Tokens
from fusecli.backends.compiled import attention, jit, target
from fusecli.backends.compiled.attention import prepare
from fusecli.backends.compiled.attention_direct import MOST_PAIRS
from fusecli.backends.compiled.attention_loops import Shape, scratch_floats, write_attention

EPSILON = float(np.finfo(np.float32).eps)
BLOCKINGS = ["SSE", "AVX2_ZEN", "AVX2", "AVX512", "NEON"]
# On both sides of the ends of strips, register blocks and tiles.
QUERY_COUNTS = [1, 0, 49, 3, 8, 9, 16, 17, 24, 33, 48, 0, 97, 5, 1, 1, 4, 5, 33]
KEY_COUNTS = [1, 7, 40, 0, 2, 3, 95, 96, 97, 127, 128, 0, 129, 300, 32, 33, 8, 8, 1]

both_layouts = pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
both_ways = pytest.mark.parametrize("queries", [1, MOST_PAIRS], ids=["direct", "tiled"])


def attend(queries, keys_values, query_counts, key_counts, heads, shared, blocking=None):
    host = jit.host()._replace(blocking=blocking or jit.host().blocking)
    return attention.attend(Tokens(queries, query_counts), Tokens(keys_values, key_counts), heads, shared, host)


class Call(NamedTuple):
    queries: np.ndarray
    keys_values: np.ndarray
    query_counts: np.ndarray
    key_counts: np.ndarray
    heads: int
    shared: bool

    def rows(self):
        queries = np.split(self.queries, np.cumsum(self.query_counts)[:-1])
        keys_values = np.split(self.keys_values, np.cumsum(self.key_counts)[:-1])
        for q, kv in zip(queries, keys_values, strict=True):
            yield Call(q, kv, np.array([len(q)]), np.array([len(kv)]), self.heads, self.shared)


def random_call(query_counts, key_counts, heads=3, width=32, shared=False):
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((sum(query_counts), heads * width), np.float32) * (2 / width) ** 0.5
    keys_values = rng.standard_normal((sum(key_counts), width if shared else 2 * heads * width), np.float32)
    return Call(queries, keys_values, np.array(query_counts, np.int64), np.array(key_counts, np.int64), heads, shared)


def call_with_scores(scores, values, queries=1):
    """Equal queries, whose scores are exactly these."""
    keys_values = np.stack([scores, values], axis=1).astype(np.float32)
    return Call(np.ones((queries, 1), np.float32), keys_values, np.array([queries]), np.array([len(scores)]), 1, False)


def definition(call, dtype):
    mixed, log_totals = [], []
    width = call.queries.shape[1] // call.heads
    for row in call.rows():
        if not len(row.keys_values):
            mixed.append(np.zeros(row.queries.shape))
            log_totals.append(np.full((len(row.queries), call.heads), -np.inf))
            continue
        q, kv = (x.astype(dtype).reshape(len(x), x.shape[1] // width, width).swapaxes(0, 1) for x in row[:2])
        k, v = (kv, kv) if call.shared else np.split(kv, 2)
        scores = q @ k.swapaxes(1, 2)
        peak = scores.max(-1, keepdims=True)
        weights = np.exp2(scores - peak)
        total = weights.sum(-1, keepdims=True)
        mixed.append((weights @ v / total).swapaxes(0, 1).reshape(row.queries.shape))
        log_totals.append((peak + np.log2(total))[..., 0].T)
    return np.concatenate(mixed), np.concatenate(log_totals)


def assert_as_accurate_as_float32(call, blocking=None):
    results = attend(*call, blocking=blocking)
    for result, single, exact in zip(results, definition(call, np.float32), definition(call, np.float64), strict=True):
        assert (result.dtype, result.shape) == (np.float32, exact.shape)
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(result[~finite], exact[~finite])
        result, single, exact = result[finite], single[finite], exact[finite]
        norm = np.linalg.norm
        assert norm(result - exact) <= 2 * norm(single - exact) + EPSILON * norm(exact)


def assert_identical(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("name", BLOCKINGS)
@pytest.mark.parametrize(("width", "shared"), [(3, False), (30, False), (33, True), (131, True)])
def test_each_blocking(name, width, shared):
    assert_as_accurate_as_float32(random_call(QUERY_COUNTS, KEY_COUNTS, 3, width, shared), getattr(target, name))


@both_layouts
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (5, 2), (2, 4), (7, 5), (8, 32), (2, 65), (1, 385), (1, 3001)])
def test_widths_and_heads(heads, width, shared):
    assert_as_accurate_as_float32(random_call(QUERY_COUNTS, KEY_COUNTS, heads, width, shared))


@both_layouts
@pytest.mark.parametrize("steepness", [0, 1e-3, 30, 2e3])
@pytest.mark.parametrize("counts", [([40, 17], [500, 33]), ([2] * 200, [4] * 200)], ids=["long", "short"])
def test_flat_and_steep_scores(counts, steepness, shared):
    call = random_call(*counts, shared=shared)
    assert_as_accurate_as_float32(call._replace(queries=call.queries * steepness))


@pytest.mark.parametrize("steepness", [1, 10])
@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("counts", [([40], [1000]), ([2] * 50, [4] * 50)], ids=["long", "short"])
def test_tiny_and_huge_values(counts, size, steepness):
    call = random_call(*counts)
    call.queries[:] *= steepness
    call.keys_values[:, 96:] *= size
    assert_as_accurate_as_float32(call)


def test_100_000_keys():
    call = random_call([16], [100_000], heads=1)
    call.keys_values[:, 32:] += 3
    assert_as_accurate_as_float32(call)


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize(("first", "last"), [(0, 0), (0, 3), (-1e4, 1e4), (1e4, -1e4), (-1e4, -9990)])
def test_100_000_keys_on_a_ramp(first, last, size):
    call = call_with_scores(np.linspace(first, last, 100_000), np.linspace(size / 2, size, 100_000))
    for result, exact in zip(attend(*call), definition(call, np.float64), strict=True):
        np.testing.assert_allclose(result, exact, rtol=1e-6)


@both_ways
def test_a_huge_value_counts_by_its_tiny_weight(queries):
    for score, expected in [(-120, 1e30 * 2.0**-120), (-300, 1e-30)]:
        mixed, _ = attend(*call_with_scores([0, score], [1e-30, 1e30], queries))
        np.testing.assert_allclose(mixed, expected, rtol=1e-6)


@both_ways
def test_finite_scores_of_any_size_pick_the_highest(queries):
    sizes = np.outer(2.0 ** np.arange(8, 125), [1 - EPSILON, 1, 1 + EPSILON, 1.5]).astype(np.float32).ravel()
    for size in sizes:
        for scores in ([-size, 0, -size], [-size, size, 0], [-2 * size, -size, -2 * size]):
            mixed, log_total = attend(*call_with_scores(scores, [5, 1, 7], queries))
            np.testing.assert_allclose([mixed[0, 0], log_total[0, 0]], [1, scores[1]], rtol=2 * EPSILON)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("queries", "keys", "key"), [(19, 299, 0), (19, 299, 150), (19, 299, 298), (2, 3, 0), (2, 3, 2)]
)
@pytest.mark.parametrize("place", ["query", "key", "value"])
def test_a_bad_number_spoils_its_row_and_no_other(place, queries, keys, key, bad):
    call = random_call([5, queries, 5], [9, keys, 9])
    spoiled, others = slice(5, -5), np.r_[:5, -5:0]
    call.queries[:] = abs(call.queries)
    clean = attend(*call)
    if place == "query":
        call.queries[spoiled, 1] = bad
    else:
        call.keys_values[9 + key, 1 if place == "key" else 97] = bad
    results = attend(*call)
    assert not np.isfinite(results[0][spoiled, 1]).any()
    assert place == "value" or np.isnan(results[1][spoiled, 0]).all()
    assert_identical([x[others] for x in results], [x[others] for x in clean])


@pytest.mark.parametrize("key", [1e30, -1e30])
@both_ways
def test_an_overflowing_score_gives_nan(key, queries):
    call = call_with_scores([0, key, 0], [1, 2, 3], queries)
    assert np.isnan(attend(*call._replace(queries=call.queries * 1e30))).all()


@both_layouts
def test_a_row_is_the_same_alone(shared):
    call = random_call(QUERY_COUNTS, KEY_COUNTS, shared=shared)
    alone = zip(*(attend(*row) for row in call.rows()), strict=True)
    assert_identical(attend(*call), map(np.concatenate, alone))


@pytest.mark.parametrize("name", BLOCKINGS)
@both_layouts
def test_a_kernel_fitted_to_the_queries_gives_the_same_values(name, shared):
    call, usual = (
        random_call(QUERY_COUNTS, KEY_COUNTS, shared=shared),
        jit.host()._replace(blocking=getattr(target, name)),
    )
    assert usual.for_queries(8) != usual == usual.for_queries(9)
    for count in (8, 4096):
        fitted = usual.for_queries(count).blocking
        assert_identical(attend(*call, blocking=fitted), attend(*call, blocking=usual.blocking))


@pytest.mark.parametrize("keys", [0, 2, 40])
def test_even_rows_need_no_counts(keys):
    call = random_call([5] * 3, [keys] * 3)
    even = (Tokens(values.reshape(3, len(values) // 3, values.shape[1])) for values in call[:2])
    assert_identical(attention.attend(*even, 3, False, jit.host()), attend(*call))


def test_no_rows():
    mixed, log_total = attend(*random_call([], []))
    assert (mixed.shape, log_total.shape) == ((0, 96), (0, 3))


def test_strided_and_read_only_inputs():
    call = random_call([9], [11])
    call.keys_values.flags.writeable = False
    assert_identical(attend(*call._replace(queries=np.asfortranarray(call.queries))), attend(*call))


def test_subnormals_work_again_afterwards():
    attend(*random_call([1], [1]))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize(
    "change",
    [
        {"queries": np.zeros((5, 96))},
        {"queries": np.zeros(5, np.float32)},
        {"heads": 5},
        {"heads": 0},
        {"shared": True},
        {"query_counts": np.array([2, 4])},
        {"query_counts": np.array([5])},
        {"key_counts": np.array([10, -1])},
    ],
)
def test_arguments_that_disagree_are_refused(change):
    with pytest.raises(ValueError):
        attend(*random_call([2, 3], [4, 5])._replace(**change))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", BLOCKINGS)
@pytest.mark.parametrize(("width", "shared"), [(3, False), (30, False), (33, True), (131, True)])
def test_stays_inside_its_arrays_and_needs_no_clean_scratch(name, width, shared, side):
    blocking, shape = getattr(target, name), Shape(1 if shared else 3, width, shared)
    kernel = prepare(3, width, shared, jit.host()._replace(blocking=blocking))
    for queries, keys in [(1, 1), (1, MOST_PAIRS), (15, 127), (47, 130), (49, 5)]:
        call = random_call([queries], [keys], 3, width, shared)
        shapes = [(queries, 3), (queries, 3), scratch_floats(shape, blocking, keys)]
        written = [np.full(shape, np.nan, np.float32) for shape in shapes]
        starts = [np.array([0, queries * 3 if shared else queries]), np.array([0, keys])]
        arrays = [fenced(array, side) for array in (*call[:2], *written, *starts)]
        kernel.run(*arrays, 1)
        np.testing.assert_array_equal(arrays[0], attend(*call, blocking=blocking)[0])


def test_threads_share_one_compilation():
    calls = [random_call([30 + i], [200], width=19) for i in range(16)]
    with ThreadPoolExecutor(8) as pool:
        kernels = list(pool.map(lambda _: prepare(3, 19, False, jit.host()), calls))
        results = list(pool.map(lambda call: attend(*call), calls))
    assert all(kernel is kernels[0] for kernel in kernels)
    for call, result in zip(calls, results, strict=True):
        assert_identical(result, attend(*call))


FORK_WHILE_COMPILING = """
import os, signal, sys, threading
import numpy as np
from fusecli.backends.base import Tokens
from fusecli.backends.compiled import attention, kernels

def works(width):
    ones = Tokens(np.ones((1, 2, width), np.float32))
    return np.allclose(attention.attend(ones, ones, 1, True, kernels.host())[0], 1)

assert "llvmlite" not in sys.modules
assert works(4)
thread = threading.Thread(target=works, args=[5])
thread.start()
while thread.is_alive() and not kernels._compiling.locked():
    pass
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if works(4) and works(5) and works(6) else 1)
assert os.wait()[1] == 0 and works(7)
"""


def test_fork_while_another_thread_compiles():
    subprocess.run([sys.executable, "-c", FORK_WHILE_COMPILING], cwd=Path(__file__).parents[1], check=True, timeout=60)


@pytest.mark.parametrize("shape", [Shape(8, 32, False), Shape(1, 385, True)])
@pytest.mark.parametrize(
    ("triple", "cpu", "name"),
    [
        ("x86_64-linux-gnu", "x86-64", "SSE"),
        ("x86_64-linux-gnu", "znver3", "AVX2_ZEN"),
        ("x86_64-linux-gnu", "haswell", "AVX2"),
        ("x86_64-linux-gnu", "x86-64-v4", "AVX512"),
        ("aarch64-linux-gnu", "neoverse-n1", "NEON"),
        ("arm64-apple-darwin", "apple-m1", "NEON"),
    ],
)
def test_products_stay_in_registers(triple, cpu, name, shape):
    jit.llvm.initialize_all_targets()
    jit.llvm.initialize_all_asmprinters()
    other = target.Target(triple, cpu, "", getattr(target, name))
    try:
        machine = jit.target_machine(other)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    assembly = machine.emit_assembly(jit.as_module(write_attention(shape, other), machine))
    assert ("_kernel:" if "darwin" in triple else "kernel:") in assembly.split()
    inner_loops = re.findall(r"^(\.?LBB\w+):\n((?:[ \t].*\n)+?)\t(?:j\w+|b\.\w+)\t\1$", assembly, re.MULTILINE)
    multiplies, shifts = re.compile("fmadd|fmla|mulps"), re.compile(r"pslld|shl.*#23")
    products = [body for _, body in inner_loops if len(multiplies.findall(body)) >= 8 and not shifts.search(body)]
    assert len(products) >= 4  # scores and mixtures, for a full tile and for a strip; and their leftover terms
    assert not any(re.search(r"%rsp|\[sp|\[x29, #-", body) for body in products)
