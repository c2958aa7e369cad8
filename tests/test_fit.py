"""fusecli fit, and what fuse makes of the files that it writes."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from conftest import ROOT, call
from reference import assert_close, load, output_of, random_mask, random_tensors, save

from fusecli import AttentionFusion
from fusecli.learning import examples, trainer
from fusecli.learning.optimizer import AdamW

WEIGHTS = "trained.safetensors"
QUICK = ("--hidden-dim", 16, "--heads", 2, "--learning-rate", 0.01, "--epochs", 12, "--device", "cpu")
QUICK += ("--layout", "batch-first")  # 4-D features need it stated
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def keep_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def start(files, *flags, status=0):
    """Train on one dict of tensors, or on a list of them. Such small steps are quickest on one thread."""
    files = files if isinstance(files, list) else [files]
    paths = [save(f"train-{i}.safetensors", tensors) for i, tensors in enumerate(files)]
    are_few = (
        files[0]["y"].dtype.kind == "i"
        and files[0]["y"].min() >= 0
        and files[0]["y"].max() < 3 < len(files[0]["y"]) < 15
    )
    flags = (*flags, "--task", "classify") if are_few else flags
    return call("fit", *paths, "--target", "y", "-o", WEIGHTS, "--threads", 1, *flags, status=status)


def fit(files, *flags):
    return start(files, *QUICK, "--json", "--force", *flags).lines[0]


def apply(tensors, *flags):
    return output_of("fuse", tensors, "--weights", WEIGHTS, *flags)


def accuracy(tensors, *flags):
    return (apply(tensors, *flags)["logits"].argmax(1) == tensors["y"]).mean()


def classes(rows=200, a=(3,), b=(4,), seed=0, masked=False):
    """Features with the token axes `a` and `b`. Only b tells the class, so it has to pass through the attention."""
    tensors = random_tensors(seed, a=(rows, *a, 5), b=(rows, *b, 6))
    labels = np.arange(rows) * 3 // rows
    tensors["b"] += 6 * np.eye(6, dtype="f4")[labels].reshape(rows, *[1] * len(b), 6)
    for i, name in enumerate("ab" * masked):
        real = tensors[f"{name}_attention_mask"] = random_mask(tensors[name].shape[:-1], seed + i)
        tensors[name][~real] = np.nan
    return tensors | {"y": labels}


@pytest.mark.parametrize("device", DEVICES)
def test_default_settings_read_held_out_digits(device):
    make = runpy.run_path(ROOT / "sample_data" / "make.py")
    tensors = make["features"](*make["digits"]())
    tensors["y"], count = tensors.pop("labels"), make["HELD_OUT"]
    report = start({name: x[count:] for name, x in tensors.items()}, "--hidden-dim", 64, "--device", device).out
    assert "validation accuracy" in report
    assert accuracy({name: x[:count] for name, x in tensors.items()}) >= 0.93


def test_the_seed_decides_every_byte():
    written = []
    for seed in (1, 1, 2):
        fit(classes(), "--epochs", 2, "--seed", seed)
        written.append(Path(WEIGHTS).read_bytes())
    assert written[0] == written[1] != written[2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "form",
    [{}, {"a": (), "b": ()}, {"a": ()}, {"masked": True}, {"a": (2, 3), "b": (2, 4), "masked": True}],
    ids=["tokens", "pooled", "mixed", "masked", "frames"],
)
def test_classes_are_learned(form, device):
    report = fit(classes(**form), "--device", device)
    assert (report["task"], report["rows"], report["validation"]["rows"]) == ("classification", 200, 30)
    assert report["validation"]["accuracy"] > 0.9
    assert accuracy(classes(seed=1, **form)) > 0.95


@pytest.mark.parametrize("outputs", [(), (1,), (3,)])
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 1e-3), (1e4, -1e6)])
def test_regression_predicts_in_the_targets_own_unit_and_shape(outputs, unit, offset):
    def measurements(seed):
        tensors = random_tensors(seed, a=(300, 3, 5), b=(300, 4, 6))
        values = tensors["a"].mean(1)[:, : max(outputs, default=1)].reshape(300, *outputs)
        return tensors | {"y": values * unit + offset}

    report, fresh = fit(measurements(0), "--no-norm"), measurements(1)
    prediction = apply(fresh)["prediction"]
    assert prediction.shape == fresh["y"].shape
    assert np.mean((prediction - fresh["y"]) ** 2) < 0.05 * fresh["y"].var()
    assert report["task"] == "regression" and report["validation"]["r2"] > 0.95
    assert report["validation"]["loss"] < 0.05 * unit**2


def test_regression_keeps_an_offset_that_only_float64_can_hold():
    tensors = {name: x.astype("f8") for name, x in classes(60).items()}
    tensors["y"] = 1.7e9 + 10 * tensors["y"]
    assert fit(tensors, "--split", "random")["validation"]["r2"] > 0.9
    assert np.mean((apply(tensors)["prediction"] - tensors["y"]) ** 2) < 0.1 * tensors["y"].var()


def test_the_best_epoch_is_saved_and_patience_ends_the_run():
    noise = classes() | {"y": np.random.default_rng(0).normal(size=200)}
    report = fit(noise, "--epochs", 100, "--patience", 3)
    assert report["epochs"] == report["best_epoch"] + 3
    stopped = Path(WEIGHTS).read_bytes()
    fit(noise, "--epochs", report["best_epoch"])
    assert Path(WEIGHTS).read_bytes() == stopped


@pytest.mark.parametrize("form", [{"masked": True}, {"a": (2, 3), "b": (2, 4), "masked": True}, {"a": ()}])
def test_the_reported_loss_is_what_fuse_gives_on_the_row_held_out(form):
    tensors = classes(5, **form) | {"y": np.arange(5.0)}
    validation = fit(tensors, "--epochs", 1)["validation"]
    assert validation["rows"] == 1
    assert np.isclose((apply(tensors)["prediction"] - tensors["y"]) ** 2, validation["loss"], 1e-4).sum() == 1


@pytest.mark.parametrize("frames", [(), (2,)])
def test_files_of_different_token_counts_train_like_one_padded_file(frames):
    whole = classes(60, (*frames, 3), (*frames, 4))
    short = {"a": whole["a"][:20, ..., :2, :], "b": whole["b"][:20, ..., :1, :], "y": whole["y"][:20]}
    fit([short, {name: x[20:] for name, x in whole.items()}], "--epochs", 2)
    from_files = load(WEIGHTS)
    for name in "ab":
        real = whole[f"{name}_attention_mask"] = np.ones(whole[name].shape[:-1], bool)
        real[:20, ..., short[name].shape[-2] :] = False
        whole[name][~real] = np.nan
    fit(whole, "--epochs", 2)
    np.testing.assert_equal(load(WEIGHTS), from_files)


@pytest.mark.parametrize(("layout", "axes"), [("time-first", (1, 0, 2)), ("channels-first", (0, 2, 1))])
def test_a_layout_trains_like_the_transposed_file(layout, axes):
    tensors = classes(40)
    fit(tensors, "--epochs", 2)
    expected = load(WEIGHTS)
    fit(tensors | {"b": tensors["b"].transpose(axes)}, "--epochs", 2, "--layout", f"b={layout}")
    np.testing.assert_equal(load(WEIGHTS), expected)


@pytest.mark.parametrize("pieces", [4, 256])
def test_data_larger_than_the_pool_is_read_in_pools_each_pass(monkeypatch, pieces):
    monkeypatch.setattr(examples, "POOL_ELEMENTS", 1000)
    monkeypatch.setattr(examples, "PIECES_PER_POOL", pieces)
    passes, pools = [], examples.Examples.pools

    def watched(self, wanted, generator):
        passes.append([])
        for pool in pools(self, wanted, generator):
            passes[-1] += pool.samples.tolist()
            assert sum(tokens.values.size for tokens in pool.features) <= 1000
            yield pool

    monkeypatch.setattr(examples.Examples, "pools", watched)
    fit([classes(113, masked=True), classes(87, (2,), (3,), seed=2)], "--epochs", 6)
    assert len(passes) == 12
    assert all(
        sorted(training + held_out) == list(range(200))
        for training, held_out in zip(passes[::2], passes[1::2], strict=True)
    )
    assert accuracy(classes(seed=1)) > 0.95


def test_an_input_that_is_replaced_between_passes_stops_the_training(monkeypatch):
    monkeypatch.setattr(examples, "POOL_ELEMENTS", 1000)
    pools = examples.Examples.pools

    def replacing(self, wanted, generator):
        os.replace(save("other", classes(seed=1)), "train-0.safetensors")
        return pools(self, wanted, generator)

    monkeypatch.setattr(examples.Examples, "pools", replacing)
    assert "changed since its labels were read" in start(classes(), *QUICK, status=1).err
    assert not Path(WEIGHTS).exists()


def test_an_output_that_cannot_be_written_is_found_before_the_features_are_read(monkeypatch):
    monkeypatch.setattr(examples.Examples, "__init__", None)
    assert "can't be written" in start(classes(), *QUICK, "-o", "/proc/new/weights.safetensors", status=1).err


@pytest.mark.parametrize(
    "flags",
    [
        "--layout b=channels-first --no-mask",
        "--mask b=valid",
        "--padding-mask b=b_attention_mask",
        "--pad-value b=0 --no-mask",
    ],
)
def test_fuse_reads_a_file_as_fit_did(flags):
    tensors, real = classes(20, b=(6,)), random_mask((20, 6)) & (np.arange(6) != 5) | (np.arange(6) == 0)
    tensors["b"][~real] = 0
    tensors |= {"b_attention_mask": ~real} if "padding" in flags else {"valid": real} if "valid" in flags else {}
    fit(tensors, "--epochs", 1, *flags.split())
    unpadded = ["--mask", "b=none"] if "layout" in flags else []
    np.testing.assert_array_equal(apply(tensors, *unpadded)["logits"], apply(tensors, *flags.split())["logits"])


def stored_forms():
    """For each, a file, the flags that say how to read it, and the real tokens of a and b."""
    tensors, lengths = classes(20, b=(4,)), 1 + np.arange(20) % 4
    a, b, real = tensors["a"], tensors["b"], np.arange(4) < lengths[:, None]
    padded = [a, b], [None, real]
    forms = {
        "lengths": ({"b": b, "n": lengths}, "--lengths b=n", *padded),
        "token-ids": ({"b": b, "input_ids": real * 5}, "--pad-value input_ids=0", *padded),
        "nan": ({"b": np.where(real[..., None], b, np.nan)}, "--pad-value nan", *padded),
        "stride": ({"b": b, "m": real.repeat(3, 1)}, "--mask b=m --mask-stride b=3", *padded),
        "offsets": ({"b": b[real], "cuts": np.append(0, lengths.cumsum())}, "--offsets b=cuts", *padded),
        "packed-lengths": ({"b": b[real], "n": lengths}, "--lengths b=n", *padded),
        "layers": (
            {"a": np.stack([-b, b, 2 * b]), "m": real},
            "--features a --layout LBTD --layers 2,1 --mask m",
            [2 * b, b],
            [real, real],
        ),
    }
    return [pytest.param(tensors | form[0], *form[1:], id=name) for name, form in forms.items()]


@pytest.mark.parametrize(("tensors", "flags", "features", "masks"), stored_forms())
def test_the_weights_record_every_way_of_reading(tensors, flags, features, masks):
    start(tensors, "--hidden-dim", 8, "--heads", 2, "--epochs", 1, *flags.split())
    weights = load(WEIGHTS)
    mean = reference.aggregate([reference.fuse(features, weights, 2, masks=masks)[0]], "average", masks[:1])
    assert_close(apply(tensors)["logits"], mean @ weights["head.weight"].T + weights["head.bias"])


def test_weights_know_the_recipe_of_their_inputs():
    save("in.safetensors", classes(30))
    for mode in ("last", "max"):
        call("aggregate", "in.safetensors", "--mode", mode, "--keep", "y", "-o", f"{mode}.safetensors")
    training = ["fit", "last.safetensors", "--target", "y", "-o", WEIGHTS, *QUICK, "--epochs", 1]
    assert "mode max, but last.safetensors with mode last" in call(*training, "max.safetensors", status=1).err
    assert "the same file" in call(*training, "./last.safetensors", status=1).err
    call(*training)
    assert "trained on results of mode last" in call("fuse", "max.safetensors", "--weights", WEIGHTS, status=1).err
    call("fuse", "max.safetensors", "--weights", WEIGHTS, "--allow-mixed")
    call("fuse", "last.safetensors", "--weights", WEIGHTS)
    unrecorded = apply({"any name": load("last.safetensors")["aggregated"]})
    np.testing.assert_array_equal(unrecorded["logits"], load("last.fused.safetensors")["logits"])


def test_features_in_mixed_units_are_learned():
    z = np.random.default_rng(0).standard_normal((300, 4))
    tensors = {"state": (z * [1, 300, 300, 1e-3] + [0, 1000, 500, 0]).astype("f4"), "y": (z[:, 3] > 0).astype("i8")}
    assert fit(tensors)["validation"]["accuracy"] > 0.9 and accuracy(tensors) > 0.95


@pytest.mark.parametrize("fusion", ["attention", "mlp"])
@pytest.mark.parametrize("constant", [0, 0.1, 1.7e9])
def test_a_constant_column_changes_nothing(fusion, constant):
    logits = []
    for value in (1, constant):
        tensors = classes(30, a=(9,), masked=True)
        tensors["a"][..., 0] = value
        fit(tensors, "--fusion", fusion, "--epochs", 2)
        logits.append(apply(tensors)["logits"])
    assert_close(*logits)


def test_a_constant_target_column_is_predicted_and_not_scored():
    tensors = classes(100)
    tensors["y"] = np.column_stack([tensors["y"], np.full(100, 50.0)])
    validation = fit(tensors, "--split", "random")["validation"]
    assert validation["r2"] == validation["worst_r2"] > 0.9
    assert (apply(tensors)["prediction"][:, 1] == 50).all()


def test_several_fusions_train_as_each_would_alone_and_the_best_is_saved():
    tensors = random_tensors(a=(300, 2), b=(300, 2))
    tensors["y"] = (tensors["a"][:, 0] * tensors["b"][:, 0] > 0).astype("i8")  # which no linear map tells
    alone = {fusion: fit(tensors, "--fusion", fusion) for fusion in ("concat", "mlp")}
    together = fit(tensors, "--fusion", "concat,mlp")
    assert [(one["fusion"], one["validation"]) for one in together["compared"]] == [
        (fusion, one["validation"]) for fusion, one in alone.items()
    ]
    assert (together["fusion"], together["digest"]) == ("mlp", alone["mlp"]["digest"])
    assert accuracy(tensors) > 0.85 > 0.75 > alone["concat"]["validation"]["accuracy"]


def test_the_report_shows_the_fusions_side_by_side():
    tensors = classes(30) | {"part": np.arange(30) % 5}
    np.savez("in.npz", **tensors | {"part": np.array(["train"] * 3 + ["val", "test"])[tensors["part"]]})
    command = ["fit", "in.npz", "--target", "y", "--split", "part", "-o", WEIGHTS, *QUICK, "--epochs", 1, "--force"]
    report = call(*command, "--fusion", "attention,mlp,concat", "--json").lines[0]
    shown = {
        line.split()[0]: line for line in call(*command, "--fusion", "attention,mlp,concat").out.splitlines() if line
    }
    for one in report["compared"]:
        scores = [f"{one[part]['accuracy']:.1%}" for part in ("validation", "test")]
        assert shown[one["fusion"]].split()[1:5:3] == scores
        assert shown[one["fusion"]].endswith("saved") == (one["fusion"] == report["fusion"])
    assert "chose the epoch and the fusion" in shown["validation"]


def test_the_weights_are_on_disk_before_they_get_their_name(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), os.path.exists(WEIGHTS))))
    fit(classes(20), "--epochs", 1)
    (status, was_named), final = synced[0], os.stat(WEIGHTS)
    assert (status.st_ino, status.st_size, was_named) == (final.st_ino, final.st_size, False)


def test_one_long_row_makes_no_other_row_long(monkeypatch):
    pairs, attend = [], AttentionFusion._attend

    def counting(self, rectangle):
        pairs.append(rectangle.queries[..., 0].numel() * rectangle.keys_values.shape[1])
        return attend(self, rectangle)

    monkeypatch.setattr(AttentionFusion, "_attend", counting)
    lengths = np.where(np.arange(200) == 5, 100, 2)
    fit(classes(200, (100,), (100,)) | {"n": lengths}, "--lengths", "a=n", "--lengths", "b=n", "--epochs", 1)
    assert sum(lengths**2) <= sum(pairs) < 1.5 * sum(lengths**2)


def test_a_batch_that_is_run_in_parts_trains_as_a_whole_one(monkeypatch):
    tensors, logits = classes(40, masked=True), []
    for elements in (trainer._PART_ELEMENTS, 3000):
        monkeypatch.setattr(trainer, "_PART_ELEMENTS", elements)
        fit(tensors, "--epochs", 2, "--dropout", 0)
        logits.append(apply(tensors)["logits"])
    assert_close(*logits, 1e-3)


def test_a_frame_without_tokens_stops_fit_where_it_would_stop_fuse():
    tensors = classes(20, (2, 3), (2, 4), masked=True)
    tensors["a_attention_mask"][4, 1] = False
    assert "row 4 (time 1) has no real token in a" in start(tensors, *QUICK, "--fusion", "mlp", status=1).err


def test_settings_are_recorded():
    fit(classes(20), "--epochs", 1, "--features", "b,a", "--query", "a", "--no-residual", "--no-norm", "--dropout", 0.3)
    module = AttentionFusion.load(WEIGHTS)
    assert (module.input_features, module.input_feature_query) == (["b", "a"], "a")
    assert (module.use_residual, module.use_norm) == (False, False)
    assert (module.attention.num_heads, module.attention.dropout) == (2, 0.3)


@pytest.mark.parametrize(
    "form",
    [{}, {"a": ()}, {"a": (9,), "masked": True}, {"a": (3, 4), "b": (3, 2), "masked": True}],
    ids=["tokens", "mixed", "masked", "frames"],
)
def test_logits_are_the_head_of_the_mean_real_token(everywhere, form):
    tensors = classes(7, **form)
    fit(tensors, "--epochs", 1)
    weights, masks = load(WEIGHTS), [tensors.get(f"{name}_attention_mask") for name in "ab"]
    fused, _ = reference.fuse([tensors["a"], tensors["b"]], weights, 2, masks=masks)
    real = None if masks[0] is None else [masks[0].reshape(7, -1)]
    mean = reference.aggregate([fused.reshape(7, -1, 16)], "average", real)
    output = apply(tensors, *everywhere)
    assert_close(output["fused"], fused)
    assert_close(output["logits"], mean @ weights["head.weight"].T + weights["head.bias"])


SMALL = classes(6)
EMPTY_ROW = np.arange(6)[:, None].repeat(4, 1) != 4


def test_a_row_without_keys_trains_when_allowed():
    tensors = SMALL | {"b_attention_mask": EMPTY_ROW}
    fit(tensors, "--empty-rows", "zero", "--epochs", 2)
    assert np.isfinite(apply(tensors, "--empty-rows", "zero")["logits"]).all()


@pytest.mark.parametrize(
    ("files", "flags", "status", "message"),
    [
        (SMALL, ["--target", "z"], 1, "z"),
        (SMALL, ["--target", "y", "--groups", "*"], 1, "Name one tensor"),
        (SMALL | {"y": np.ones((6, 2))}, ["--features", "a,y"], 1, "also a feature"),
        (SMALL | {"y": np.arange(5)}, [], 1, "5"),
        (SMALL | {"y": np.ones((6, 2), int)}, [], 1, "(6, 2)"),
        (SMALL | {"y": np.ones((6, 2, 2))}, [], 1, "(6, 2, 2)"),
        (SMALL | {"y": np.array([0, 1, -100, 0, 1, 0])}, [], 1, "-100 in row 2"),
        (SMALL | {"y": np.array([0, 1, 0, 10**12, 1, 0])}, [], 1, "in row 3"),
        (SMALL | {"y": np.array([0, np.nan, 0, 0, 1, 0])}, [], 1, "nan in row 1"),
        (SMALL | {"b": np.where(EMPTY_ROW[..., None], SMALL["b"], np.inf)}, [], 1, "b holds NaN or infinity in row 4"),
        (SMALL | {"b_attention_mask": EMPTY_ROW}, [], 1, "row 4 has no real key"),
        (SMALL | {"b_pad": EMPTY_ROW}, [], 1, "b_pad"),
        (SMALL | {"y": np.arange(6) * 7}, [], 1, "--task regress"),
        (classes(1), [], 1, "a row each"),
        ([SMALL, SMALL | {"b": SMALL["a"]}], [], 1, "train-1.safetensors"),
        ([SMALL, SMALL | {"y": np.ones(6)}], [], 1, "train-1.safetensors"),
        (SMALL, ["--query", "z"], 1, "z"),
        (SMALL, ["-o", "train-0.safetensors", "--force"], 1, "input"),
        (SMALL, ["-o", "weights.pt"], 2, ".safetensors"),
        (SMALL, ["--heads", 3], 2, "divisible"),
        (SMALL, ["--dropout", 1], 2, "--dropout"),
        (SMALL, ["--validation", 0], 2, "--validation"),
        (SMALL, ["--learning-rate", "nan"], 2, "--learning-rate"),
        (SMALL, ["--device", "cuda:99"], 1, "cuda:99"),
    ],
)
def test_errors(files, flags, status, message):
    assert message in " ".join(start(files, *QUICK, *flags, status=status).err.split())
    assert not Path(WEIGHTS).exists()


def test_earlier_weights_are_kept_unless_forced():
    fit(SMALL, "--epochs", 1)
    earlier = Path(WEIGHTS).read_bytes()
    assert "--force" in start(SMALL, *QUICK, status=1).err
    assert Path(WEIGHTS).read_bytes() == earlier


def test_the_optimizer_takes_the_steps_of_torchs_own():
    ours, theirs = ([torch.linspace(-1, 2, 5).requires_grad_() for _ in range(2)] for _ in range(2))
    our_optimizer, their_optimizer = AdamW(ours, 0.05), torch.optim.AdamW(theirs, 0.05)
    for step in range(6):
        their_optimizer.zero_grad()
        for parameters, optimizer in ((ours, our_optimizer), (theirs, their_optimizer)):
            sum((one**4).sum() for one in parameters[: 1 + step % 2]).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
