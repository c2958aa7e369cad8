"""Doing as a hint or `inspect` says gives the reference's value."""

import re
import shlex
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from conftest import call
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import aggregate, assert_close, leading_mask, load, random_tensors, save
from sources import Sample, put, sources

SAMPLE = Sample([3, 9, 4, 6, 5], width=8)
SCREEN = 30  # lines


class Form(NamedTuple):
    """A file that stops the run, and what its owner knows."""

    content: object
    truths: list[str]  # words of the condition that holds, for each stop in turn
    scales: list  # the right reading
    masks: list | None
    is_advised: bool = True  # inspect's first command reads it so, and otherwise its last
    name: str = "in.pkl"


def forms(x):
    a, b, mask, counts = x.a, x.b, x.mask, x.counts
    tokens = np.arange(mask.size).reshape(mask.shape) + 5
    samples = 400 + 320 * (counts - 1) + 17
    layers = {f"h.{i}": a + i for i in range(4)}
    one_a, one_b = a[0, : counts[0]], b[0, : counts[0]]

    def masked(content, *truths, scales=(a,), **settings):
        return Form(content, truths, list(scales), [mask] * len(scales), **settings)

    def unmasked(content, *truths, scales, **settings):
        return Form(content, truths, scales, None, **settings)

    def stacked(axes, truth):
        return masked({"h": np.einsum(f"LBTD->{axes}", x.layers), "attention_mask": mask}, truth, scales=x.layers)

    return {
        "lengths": masked({"h": a, "seq_len": counts}, "counts each row"),
        "shares": masked({"h": a, "wav_lens": counts / counts.max()}, "counts each row"),
        "tuple": masked((a, counts), "counts each row"),
        "mask": masked({"h": a, "valid": mask}, "nonzero is real"),
        "padding-mask": masked({"h": a, "src_key_padding_mask": ~mask}, "nonzero is padding"),
        "pairs": masked(
            {"a": a, "a_is_pad": ~mask, "b": b, "b_is_pad": ~mask}, "padding in a_", "padding in b_", scales=(a, b)
        ),
        "additive": masked({"h": a, "attention_mask": np.where(mask, 0, -1e4)}, "zero is real"),
        "lengths-as-mask": masked({"h": a, "attention_mask": counts}, "counts each row"),
        "token-ids": masked({"h": a, "input_ids": np.where(mask, tokens, 1)}, "padding token"),
        "zeros": masked(x.filled(0), "zeros are padding", scales=(a, b)),
        "nan": masked(x.filled(np.nan), "NaN are padding", scales=(a, b)),
        "real-zeros": unmasked({"h": x.filled(0)["a"]}, "no padding", scales=[x.filled(0)["a"]]),
        "one-without-padding": Form(
            {"a": a, "a_lengths": counts, "b": x.filled(0)["b"]},
            ["b has no padding"],
            [a, x.filled(0)["b"]],
            [mask, None],
        ),
        "wav2vec2-mask": masked(
            layers | {"attention_mask": leading_mask(samples, samples.max())}, "wav2vec2", scales=layers.values()
        ),
        "wav2vec2-lengths": masked(layers | {"wav_len": samples}, "counts each", "wav2vec2", scales=layers.values()),
        "whisper": masked({"h": a, "attention_mask": mask.repeat(2, 1)}, "stands for 2"),
        "strided-scale": Form(
            {"a": a, "b": b[:, ::2], "attention_mask": mask}, ["stands for 2"], [a, b[:, ::2]], [mask, mask[:, ::2]]
        ),
        "time-first": masked({"h": a.swapaxes(0, 1), "lengths": counts}, "(time, batch, width)"),
        "channels-first": masked(
            {"a": a.swapaxes(1, 2), "b": b.swapaxes(1, 2), "attention_mask": mask}, "(batch, channels", scales=(a, b)
        ),
        "LBTD": stacked("LBTD", "(layers, batch, time"),
        "BLTD": stacked("BLTD", "(batch, layers, time"),
        "BTLD": stacked("BTLD", "(batch, time, layers"),
        "TLD": unmasked(
            {"h": np.stack([one_a, one_b], 1), "token_ids": tokens[0, : counts[0]]},
            "(time, layers, width)",
            scales=[one_a[None], one_b[None]],
        ),
        "whole-output": masked(
            {"last_hidden_state": a, "hidden_states": (b, a), "attention_mask": mask}, "want last_hidden_state"
        ),
        "states-beside-pooled": unmasked({"p": a, "q": b, "r": a[:, 0]}, "want p", scales=[a]),
        "generate": unmasked([(a[:, :2], b[:, :2]), (a[:, 2:], b[:, 2:])], "generate()", scales=[b]),
        "tensor-each": masked({f"s{i}": row for i, row in enumerate(x.rows(a))}, "each is a sample"),
        "transposed-tensors": masked(
            {f"s{i}": row.T for i, row in enumerate(x.rows(a))}, "(width, time)", is_advised=False
        ),
        "matrix-beside-labels": unmasked(
            {"h": one_a, "labels": np.arange(counts[0]) + 1}, "one sample", scales=[one_a[None]], is_advised=False
        ),
        "packed": masked(x.packed | {"ptr": x.offsets}, "is packed", scales=(a, b)),
        "packed-lengths": masked({"h": a[mask], "seq_lens": counts}, "is packed"),
        "packed-layers": masked(
            {"h": np.stack([a[mask], b[mask]], 1), "cu_seqlens": x.offsets}, "all rows' steps", scales=(a, b)
        ),
        "fairseq": masked(a[mask], "end to end", name="train.npy"),
        "empty-row": Form(
            {"h": a, "lengths": counts * (counts > counts.min())},
            ["give zeros"],
            [a],
            [mask & (counts > counts.min())[:, None]],
        ),
    }


def written(form, sample):
    np.savetxt("train.len", sample.counts, "%d")
    return put(form.name, form.content)


def ways_out(error):
    """The flags that a hint offers, by their conditions."""
    offer = re.search(r"hint: Add (.*?)\.(?: [A-Z-]|$)", error.strip())
    assert offer, error
    ways = (way.removeprefix("or ").split(" if ", 1) for way in offer[1].split("; "))
    return {condition: shlex.split(flags) for flags, condition in ways}


def result_of(command):
    """Of a line that `inspect` printed."""
    call(*shlex.split(command)[1:], "-o", "out.safetensors")
    return load("out.safetensors")["aggregated"]


def commands_for(path):
    return [line for line in call("inspect", path).out.splitlines() if line.startswith("fusecli ")]


# The lengths differ from each other and from the number of rows and the width, and one row has three steps of padding.
@pytest.mark.parametrize("name", forms(SAMPLE))
@settings(max_examples=3)
@given(
    st.lists(st.sampled_from([2, 4, 6, 7]), min_size=2, max_size=4, unique=True).flatmap(
        lambda some: st.permutations([*some, 10])
    ),
    st.sampled_from(["average", "last,max", "weighted-mean,std"]),
)
def test_following_the_hints_gives_the_right_value(name, counts, mode):
    sample = Sample(counts, width=8)
    form = forms(sample)[name]
    with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
        arguments = ["aggregate", written(form, sample), "--mode", mode, "-o", "out"]
        for truth in form.truths:
            ways = ways_out(call(*arguments, status=1).err)
            (flags,) = [flags for condition, flags in ways.items() if truth in condition]
            arguments += flags
        call(*arguments)
        assert_close(load("out")["aggregated"], aggregate(form.scales, mode, form.masks))


UNKNOWABLE = ("real-zeros", "one-without-padding")


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_inspect_says_that_it_takes_zeros_for_padding(name):
    assert "If steps of zeros are padding" in call("inspect", written(forms(SAMPLE)[name], SAMPLE)).out


@pytest.mark.parametrize("name", [name for name in forms(SAMPLE) if name not in UNKNOWABLE])
def test_inspect_gives_the_command_that_the_hints_lead_to(name):
    form = forms(SAMPLE)[name]
    commands, expected = commands_for(written(form, SAMPLE)), aggregate(form.scales, "average", form.masks)
    assert_close(result_of(commands[0 if form.is_advised else -1]), expected)


@pytest.mark.parametrize(
    "source",
    sources(
        *("padded-parquet", "left", "lengths", "BTLD-layers", "batches", "files-pt", "files-DT", "files-LTD"),
        *("files-npy", "tensors-h5", "tensors-1TD", "tensors-list", "packed-own", "packed-cu_seqlens", "lists-arrow"),
    ),
)
def test_inspects_first_command_reads_each_source(source):
    path, *flags = source.write(SAMPLE)
    result = result_of(f"{commands_for(path)[0]} {'--layers ::2' if '--layers' in flags else ''}")
    assert_close(result, aggregate(SAMPLE.layers[: len(source.names)], "average", [SAMPLE.mask] * len(source.names)))


@pytest.mark.parametrize(("axes", "truth"), [("DT", None), ("1DT", None), ("TLD", "(time, layers, width)")])
def test_the_axis_that_varies_in_a_folder_is_time(axes, truth):
    for i, row in enumerate(SAMPLE.rows(SAMPLE.a)):
        put(f"in/{i}.npy", {"DT": row.T, "1DT": row.T[None], "TLD": row.reshape(-1, 2, 4)}[axes])
    (found,) = call("inspect", "in", "--json").lines
    pairs = zip(found["commands"], found["conditions"], strict=True)
    (command,) = [command for command, condition in pairs if truth is None or truth in condition]
    assert_close(result_of(command), aggregate([SAMPLE.a], "average", [SAMPLE.mask]))


def test_a_hint_that_leaves_one_feature_unmasked_keeps_the_others_mask():
    tensors = {"a": SAMPLE.a, "a_lengths": SAMPLE.counts, "b": SAMPLE.b[:, :7], "b_attention_mask": SAMPLE.mask[:, :2]}
    flags = ways_out(call("aggregate", save("in", tensors), status=1).err)["b has no padding"]
    assert_close(
        result_of(f"fusecli aggregate in {shlex.join(flags)}"),
        aggregate([SAMPLE.a, tensors["b"]], "last", [SAMPLE.mask, None]),
    )


@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        ({f"p{i}": np.ones((2 + i % 50, 4), "f4") for i in range(1000)}, ["--row-per-tensor"]),
        ({f"h.{i}": SAMPLE.filled(0)["a"] for i in range(1000)}, ["--pad-value", "0"]),
        ({f"h{i}{end}": x for i in range(500) for end, x in (("", SAMPLE.a), ("_lengths", SAMPLE.counts))}, []),
    ],
    ids=["samples", "layers", "masks"],
)
def test_a_thousand_tensors_fit_a_screen(tensors, flags):
    command = ["aggregate", save("in", tensors), "--mode", "average", *flags]
    inspected, report = call("inspect", "in").out, call(*command).out
    assert inspected.splitlines()[-1] == shlex.join(["fusecli", *command])
    for text in (inspected, report):
        assert len(text.splitlines()) <= SCREEN and max(map(len, text.splitlines())) <= 160


def test_many_failures_fit_a_screen_and_json_has_them_all():
    for i in range(60):
        put(f"in/{i}.npy", random_tensors(x=(2 + i, 4))["x"])
    ran = call("aggregate", "in", "-o", "out", "--jobs", 1, status=1)
    assert len(ran.err.splitlines()) <= SCREEN and ran.err.count("hint:") == 1 and "40 more" in ran.err
    assert len(call("aggregate", "in", "-o", "out", "--jobs", 1, "--json", status=1).lines) == 60
    assert not Path("out").exists()


@pytest.mark.parametrize("command", ["", "inspect", "aggregate", "fuse", "probe", "fit", "import-weights", "diff"])
def test_help_shows_no_python_types(command):
    text = call(*command.split(), "--help").out
    assert "Usage" in text and not re.search(r"<(bool|int|str|float|list)|\.\.\.\]?\.\.\.", text)
