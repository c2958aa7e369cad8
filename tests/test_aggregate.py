"""The modes and options of `aggregate`."""

import numpy as np
import pytest
import reference
import torch
from conftest import call
from reference import POOLINGS, assert_close, error_of, load, output_of, random_tensors, recorded, save
from torch.nn.utils import rnn

UNEVEN = random_tensors(a=(7, 10, 6), b=(7, 5, 4), c=(7, 1, 2))
EVEN = random_tensors(a=(7, 9, 6), b=(7, 9, 4))
POOLED = random_tensors(a=(7, 6), b=(7, 30))
MODES = [*POOLINGS, "flatten", "sequence", "none"]


def scales_for(mode):
    return {"concat": EVEN, "flatten": EVEN, "none": POOLED}.get(mode, UNEVEN)


def check(scales, mode, *flags, **options):
    """Each option is given to the reference as it is, and to the command as the flag of that name."""
    for name, value in options.items():
        flags += ("--" + name.replace("_", "-"), *([] if value is True else [value]))
    output = output_of("aggregate", scales, "--mode", mode, *flags)
    assert_close(output["aggregated"], reference.aggregate(scales.values(), mode, **options))
    return output


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [[4, 20]]),
        ("--mode AUTO", [[4, 20]]),
        ("--mode first", [[1, 30]]),
        ("--mode sum", [[12, 50]]),
        ("--mode Average,mean,avg", [[4, 25] * 3]),
        ("--mode max", [[7, 30]]),
        ("--mode weighted-mean", [[27 / 6, 70 / 3]]),
        ("--mode sqrt-mean", [[12 / 3**0.5, 50 / 2**0.5]]),
        ("--mode flatten --pad", [[1, 30, 7, 20, 4, 0]]),
        ("--mode sequence", [[[1, 30], [7, 20], [4, 0]]]),
        ("--mode weighted-mean --skip 1", [[5, 20]]),
        ("--mode first --normalize-each --normalize", [[0.5**0.5] * 2]),
    ],
)
def test_worked_examples(flags, expected):
    scales = {"a": np.float32([[[1], [7], [4]]]), "b": np.float32([[[30], [20]]])}
    assert_close(output_of("aggregate", scales, *flags.split())["aggregated"], np.array(expected))


@pytest.mark.parametrize("mode", [*MODES, "average,max", "max,first,weighted-mean,sqrt-mean,last,sum"])
def test_mode(mode, everywhere):
    output = check(scales_for(mode), mode, *everywhere)
    assert list(output) == ["aggregated"] and output["aggregated"].dtype == "f4"


@pytest.mark.parametrize("mode", ["average,max", "flatten", "sequence", "none"])
def test_normalizing_keeps_zeros(mode, everywhere):
    scales = {name: values.copy() for name, values in scales_for(mode).items()}
    scales["a"] *= 1000
    for values in scales.values():
        values[2] = 0
    scales["b"][4] = 0
    for options in (["normalize"], ["normalize_each"], ["normalize", "normalize_each"]):
        check(scales, mode, *everywhere, **dict.fromkeys(options, True))


@pytest.mark.parametrize("mode", [",".join(POOLINGS), "flatten", "sequence"])
def test_skip(mode, everywhere):
    check(EVEN, mode, *everywhere, skip=4)


def test_flatten_pads_at_the_end(everywhere):
    scales = random_tensors(a=(2, 10, 64), b=(2, 5, 64), c=(2, 2, 64))
    assert check(scales, "flatten", "--pad", *everywhere, normalize_each=True)["aggregated"].shape == (2, 1920)


def test_bidirectional_gives_the_final_state_of_a_packed_lstm(everywhere):
    torch.manual_seed(0)
    packed = rnn.pack_padded_sequence(torch.randn(6, 4, 3), [2, 6, 1, 4], enforce_sorted=False)
    with torch.no_grad():
        states, (final, _) = torch.nn.LSTM(3, 5, bidirectional=True)(packed)
    tensors = dict(zip(["states", "lengths"], rnn.pad_packed_sequence(states), strict=True))
    output = output_of("aggregate", tensors, "--bidirectional", "--layout", "time-first", *everywhere)
    assert_close(output["aggregated"], np.hstack(final.numpy()))


def test_bidirectional_halves_each_scale_and_leaves_other_modes_alone(everywhere):
    check(EVEN, "last,max,first", *everywhere, bidirectional=True, skip=2)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 300, 1), (300, 1, 1), (1, 1, 300), (3, 513, 2)])
def test_extreme_shapes(shape, everywhere):
    scales = {"a": random_tensors(a=shape)["a"] / 10}
    check(scales, ",".join(POOLINGS), *everywhere)
    check(scales, "flatten", *everywhere, normalize=True)


@pytest.mark.parametrize("mode", MODES)
def test_zero_rows(mode, place):
    scales = {name: values[:0] for name, values in scales_for(mode).items()}
    assert check(scales, mode, "--backend", place[0], "--device", place[1], normalize=True)["aggregated"].size == 0


def test_recorded_columns_say_where_each_part_is():
    result = check(UNEVEN, "average,max")["aggregated"]
    columns = recorded()["columns"]
    assert [(part["mode"], part["feature"]) for part in columns] == [(m, f) for m in ("average", "max") for f in "abc"]
    for part in columns:
        expected = reference.aggregate([UNEVEN[part["feature"]]], part["mode"])
        assert_close(result[:, part["start"] : part["stop"]], expected)


def test_pooled_results_can_be_joined():
    for name in "ab":
        call("aggregate", save(f"{name}.safetensors", {name: UNEVEN[name]}), "--mode", "max", "--output-name", name)
    call(
        "aggregate",
        "a.aggregated.safetensors",
        "b.aggregated.safetensors",
        "--join",
        "--mode",
        "none",
        "-o",
        "j.safetensors",
    )
    assert_close(load("j.safetensors")["aggregated"], reference.aggregate([UNEVEN["a"], UNEVEN["b"]], "max"))


@pytest.mark.parametrize(
    ("scales", "flags", "words"),
    [
        (UNEVEN, "--mode flatten", ["10", "5", "--pad"]),
        (UNEVEN, "--mode concat", ["10", "5", "--mode last"]),
        (UNEVEN, "--mode max,concat", ["10", "5"]),
        (UNEVEN, "--mode none", ["(7, 10, 6)"]),
        (UNEVEN, "--skip 1", ["row 0", "in c", "--skip 1", "--empty-rows zero"]),
        (POOLED, "", ["(7, 6)", "--mode none"]),
        (random_tensors(a=(2, 3, 4), b=(5, 3, 4)), "", ["a has 2", "b has 5"]),
        (random_tensors(a=(2, 3, 4), b=(2, 3, 5)), "--bidirectional", ["b has 5", "even"]),
        (random_tensors(a=(2, 0, 4)), "--mode sum", ["no steps"]),
        (random_tensors(a=(2, 3, 0)), "", ["no units"]),
    ],
)
def test_shapes_that_do_not_suit(scales, flags, words):
    error = error_of("aggregate", scales, *flags.split())
    assert all(word in error for word in ["in.safetensors", *words]), error


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--mode median", "median"),
        ("--mode last,", "mode"),
        ("--mode average,flatten", "flatten"),
        ("--mode sequence,max", "sequence"),
        ("--mode sequence --pad", "--pad"),
        ("--mode sum --bidirectional", "--bidirectional"),
        ("--mode none --skip 1", "--skip"),
        ("--skip -1", "--skip"),
    ],
)
def test_usage_errors(flags, word):
    assert word in error_of("aggregate", EVEN, *flags.split(), status=2)
