"""Ways to a plausible wrong number, to lost work, or to a remedy that misleads."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import call, spawn
from reference import (
    aggregate,
    assert_close,
    fuse,
    load,
    output_of,
    random_tensors,
    random_weights,
    recorded,
    save,
    weights_flags,
)
from sources import put

from fusecli import aggregate_multiscale
from fusecli.backends import numpy_backend
from fusecli.backends.choice import start_backend
from fusecli.backends.compiled import halves
from fusecli.backends.torch_ops import TorchOps
from fusecli.base import cores
from fusecli.engine import plan
from fusecli.files import atomic
from fusecli.fusion import compiling

OUT = "out.safetensors"
BATCHES = list(random_tensors(a=(2, 5, 4), b=(3, 5, 4), c=(2, 5, 4)).values())
ALL_HALVES = np.arange(1 << 16, dtype="u2").view("f2")


@pytest.fixture
def folder():
    for i, x in enumerate(BATCHES):
        put(f"in/{i}.safetensors", {"h": x})


def merged(*arguments):
    call("aggregate", *arguments, "--merge", "-o", OUT)
    return load(OUT)["aggregated"]


def refused_merge(*arguments):
    ran = call("aggregate", *arguments, "--merge", "-o", OUT, status=1)
    assert not os.path.exists(OUT)
    return ran.err


def statuses(*arguments):
    return [line["status"] for line in call("aggregate", "in", "-o", "out", "--resume", "--json", *arguments).lines]


@pytest.mark.parametrize(
    ("stale", "words"),
    [
        ("--mode max", ["mode max", "mode average"]),
        ("--mode average --normalize", ["no normalize"]),
        ("--mode average --skip-last 1", ["skip-last 1"]),
    ],
)
def test_a_merge_refuses_a_stale_recipe(stale, words, folder):
    call("aggregate", "in", *stale.split(), "-o", "pooled")
    call("aggregate", "in", "--mode", "average", "-o", "pooled", "--shard", "0/2")
    error = refused_merge("pooled", "--mode", "none")
    assert all(word in error for word in [*words, "pooled/1.safetensors", "--allow-mixed"])
    each = [load(f"pooled/{i}.safetensors")["aggregated"] for i in range(3)]
    assert_close(merged("pooled", "--mode", "none", "--allow-mixed"), np.vstack(each))


def test_a_merge_takes_files_without_a_record_beside_results(folder):
    call("aggregate", "in", "--mode", "max", "-o", "pooled")
    save("pooled/1.safetensors", {"mine": BATCHES[1].max(1)})
    assert_close(merged("pooled", "--mode", "none"), np.vstack(BATCHES).max(1))


@pytest.mark.parametrize("pooled_first", [False, True])
def test_a_merge_refuses_results_of_other_weights(pooled_first, folder):
    for seed, shard in ((0, "0/1"), (1, "1/2")):
        call("fuse", "in", *weights_flags(random_weights([4], 8, seed=seed), 2, "h", "h"), "-o", "f", "--shard", shard)
    if pooled_first:
        call("aggregate", "f", "-o", "pooled")
    assert "weights" in (refused_merge("pooled", "--mode", "none") if pooled_first else refused_merge("f"))


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_merge_refuses_one_file_under_two_names(link, folder):
    link(os.path.abspath("in/1.safetensors"), "in/latest.safetensors")
    assert "same file as in/1.safetensors" in refused_merge("in")


def test_hidden_files_and_lost_and_found_are_left_out(folder):
    for name in (".ipynb_checkpoints/0-checkpoint", "._0", "lost+found/7"):
        put(f"in/{name}.safetensors", {"h": BATCHES[0]})
    assert_close(merged("in"), np.vstack(BATCHES)[:, -1])


@pytest.mark.parametrize(("name", "status"), [("lost+found", 0), ("0-private", 1)])
def test_a_folder_that_cannot_be_listed_does_not_end_the_batch(name, status, folder, monkeypatch):
    def as_another_user(function, path, *arguments, **options):  # since root may read everything
        if str(path).rstrip("/").endswith(name):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return function(path, *arguments, **options)

    os.mkdir(f"in/{name}")
    with monkeypatch.context() as patched:
        for function in (os.scandir, os.open):
            patched.setattr(os, function.__name__, partial(as_another_user, function))
        ran = call("aggregate", "in", "-o", "out", status=status)
    assert len(os.listdir("out")) == 3 and ran.err.count("permission denied") == status


@pytest.mark.parametrize("name", ["x.json", "x.TSV", "x.pkl", "x.h5", "x.npz", "x.arrow", "x.safetensors.gz"])
def test_a_result_is_never_written_under_another_formats_extension(name):
    assert ".safetensors" in call("aggregate", put("in.npy", BATCHES[0]), "-o", name, status=2).err
    assert os.listdir() == ["in.npy"]


def test_a_header_line_in_a_list_fails_alone_and_moves_nothing(folder):
    Path("list").write_text("path\nin/0.safetensors\nin/1.safetensors\n")
    assert "path: unreadable" in call("aggregate", "--files-from", "list", "-o", "out", status=1).err
    assert sorted(os.listdir("out")) == ["0.safetensors", "1.safetensors"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("flags", [[], ["-0"]])
def test_a_list_in_utf_16_is_told_to_be_converted(encoding, flags, folder):
    Path("list").write_text("in/0.safetensors\r\n", encoding)
    error = call("aggregate", "--files-from", "list", *flags, "-o", "out", status=1).err
    assert "UTF-16" in error and "-0" not in error


def test_a_sequence_of_uneven_scales_is_not_saved_where_its_zeros_would_be_forgotten():
    scales = random_tensors(a=(2, 6, 4), b=(2, 3, 4))
    command = ["aggregate", save("in", scales), "--mode", "sequence", "-o", "out.npy"]
    assert "--no-mask" in call(*command, status=1).err and os.listdir() == ["in"]
    call(*command, "--no-mask")
    assert_close(np.load("out.npy"), aggregate(scales.values(), "sequence"))


@pytest.fixture
def flushing():
    """This thread reads subnormal numbers as zero."""
    assert torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


@pytest.fixture(params=["table", "compiled"])
def either_widening(request, monkeypatch):
    start_backend.cache_clear()
    monkeypatch.setattr(numpy_backend, "HALVES_WORTH_COMPILING", 0 if request.param == "compiled" else np.inf)
    yield
    start_backend.cache_clear()


def assert_same_values(actual, expected):
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(actual), is_nan)
    assert np.array_equal(actual[~is_nan].view(f"u{actual.itemsize}"), expected[~is_nan].view(f"u{actual.itemsize}"))


def copied(x, *flags):
    return output_of("aggregate", {"x": x}, "--mode", "none", "--allow-nonfinite", "--threads", 1, *flags)["aggregated"]


@pytest.mark.parametrize("only_finite", [True, False])
def test_every_float16_survives_flushing(only_finite, either_widening, flushing):
    x = (ALL_HALVES[np.isfinite(ALL_HALVES)] if only_finite else ALL_HALVES).reshape(-1, 64)
    assert_same_values(copied(x), x.astype("f4"))
    assert_same_values(copied(x, "--dtype", "float16"), x)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_survives_flushing(name, request):
    x = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    x = x[x.float().isfinite()][None]
    expected = x.float().numpy()
    request.getfixturevalue("flushing")
    assert_same_values(copied(x), expected)


def test_small_float16_survives_flushing_in_python(flushing):
    x = np.tile(ALL_HALVES[1:1024], (2, 4, 1))
    assert_same_values(aggregate_multiscale([x], "average"), x[:, 0])


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 63, 65, 1001, 1 << 16])
def test_the_compiled_kernel_widens_any_number_of_halves(size):
    shuffled = np.random.default_rng(0).permutation(np.r_[ALL_HALVES, ALL_HALVES[:1]])
    for x in (ALL_HALVES[:size], shuffled[1 : 1 + size], shuffled[: 2 * size : 2]):
        assert_same_values(halves.widen(x), x.astype("f4"))


@pytest.mark.parametrize("layout", ["BTD", "TBD", "BDT"])
def test_float16_in_any_layout_is_widened_alike(layout, either_widening):
    x = random_tensors(x=(3, 7, 5))["x"].astype("f2")
    result = output_of("aggregate", {"x": np.einsum(f"BTD->{layout}", x)}, "--layout", layout, "--mode", "sequence")
    assert_same_values(result["aggregated"], x.astype("f4"))


@pytest.mark.parametrize(("value", "score"), [(1e-30, -42), (1e21, 40), (1e-30, 300), (1e30, -300)])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_softmax_of_tiny_and_huge_values_under_scores_far_from_zero(value, score, is_compiled, everywhere, monkeypatch):
    monkeypatch.setattr(compiling, "ATTENTION_PAYS_AT_FLOPS", 0 if is_compiled else np.inf)
    weights = {name: np.zeros_like(x) for name, x in random_weights([4, 4], 4, norm=False).items()}
    weights |= dict.fromkeys(["projections.0.weight", "projections.1.weight", "attention.out_proj.weight"], np.eye(4))
    weights["attention.in_proj_weight"] = np.vstack([np.eye(4), np.eye(4), value * np.eye(4)])
    weights = {name: x.astype("f4") for name, x in weights.items()}
    features = random_tensors(q=(1, 6, 4), k=(1, 20, 4))
    features["q"][..., 0], features["k"][..., 0] = 2, score
    flags = [*weights_flags(weights, 1, "qk", "q"), "--no-residual", *everywhere]
    expected = fuse(list(features.values()), weights, 1, residual=False)[0]
    assert_close(output_of("fuse", features, *flags)["fused"] / value, expected / value, 1e-4)


@pytest.mark.parametrize("lost_bytes", [4, 48])
def test_resume_redoes_a_result_whose_data_never_reached_the_disk(lost_bytes, folder):
    assert statuses() == ["ok"] * 3
    path = Path("out/1.safetensors")
    path.write_bytes(path.read_bytes()[:-lost_bytes] + bytes(lost_bytes))
    assert statuses() == ["skipped", "ok", "skipped"]
    assert_close(load(path)["aggregated"], BATCHES[1][:, -1])


def test_resume_redoes_the_results_of_another_version(folder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(plan, "__version__", "0.0.1")
        statuses()
    assert recorded("out/0.safetensors")["version"] == "0.0.1"
    assert (statuses(), statuses()) == (["ok"] * 3, ["skipped"] * 3)


def test_resume_knows_its_results_in_an_ascii_locale():
    put("in/é.safetensors", {"h": BATCHES[0][:1]})
    assert statuses() == ["ok"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert spawn("aggregate", "in", "-o", "out", "--resume", "--json", env=ascii_only).lines[0]["status"] == "skipped"


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("flags", ["-o r.safetensors", "-o r.csv --force", "--merge -o r.parquet"])
def test_a_replaced_result_keeps_its_permissions(flags, mode):
    command, path = ["aggregate", put("in.npy", BATCHES[0]), *flags.split()], flags.partition("-o ")[2].split()[0]
    call(*command)
    os.chmod(path, mode)
    before = os.stat(path).st_ino
    call(*command, "--mode", "sum")
    assert os.stat(path).st_ino != before and os.stat(path).st_mode & 0o777 == mode


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
@pytest.mark.parametrize("command", ["aggregate --mode average,std", "fuse --hidden-dim 32"])
def test_one_core_gives_the_same_bytes(command):
    arguments = [*command.split(), save("in", random_tensors(a=(3, 12_000, 64), b=(3, 30, 64)))]
    spawn(*arguments, "-o", "all")
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, "-m", "fusecli"]
    subprocess.run([*one_core, *arguments, "-o", "one", "--quiet"], check=True)
    assert Path("one").read_bytes() == Path("all").read_bytes()


V1 = "cpu,cpuacct"


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "10000 100000", "c/cpu.max": "1 1"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        (
            f"5:memory:/x\n4:{V1}:/job",
            {f"{V1}/job/cpu.cfs_quota_us": "400000", f"{V1}/job/cpu.cfs_period_us": "100000"},
            4,
        ),
        (f"4:{V1}:/docker/1f", {f"{V1}/cpu.cfs_quota_us": "50000", f"{V1}/cpu.cfs_period_us": "10000"}, 5),
        (f"4:{V1}:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, 64),
    ],
    ids=["v2", "parent", "child", "unlimited", "v1", "v1-container", "v1-unlimited"],
)
def test_quotas_limit_the_cores(memberships, files, expected, monkeypatch):
    for name, text in (files | {"memberships": memberships}).items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "MEMBERSHIPS", "groups/memberships")
    monkeypatch.setattr(cores, "CGROUPS", "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.usable_cores.__wrapped__() == expected


def test_only_abandoned_scraps_are_swept(folder):
    os.mkdir("out")
    with subprocess.Popen(["true"]) as ended:
        pass
    living = os.path.basename(atomic.scrap_path("out"))
    dead = living.replace(f"-{os.getpid()}-", f"-{ended.pid}-")
    foreign, forgotten = (f".fusecli-0badcafe-{ended.pid}-{serial}.partial" for serial in "12")
    for name in (living, dead, foreign, forgotten):
        Path("out", name).write_text("half")
    for name in (living, forgotten):
        os.utime(f"out/{name}", (time.time() - 3 * 24 * 3600,) * 2)
    call("aggregate", "in", "-o", "out")
    assert {name for name in os.listdir("out") if name.startswith(".")} == {living, foreign}


def test_running_out_of_descriptors_is_called_that():
    paths = [put(f"{i}.npy", BATCHES[0]) for i in range(60)]
    few = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (40, 40))
    error = spawn("aggregate", "--join", *paths, "-o", OUT, preexec_fn=few, status=1).err
    assert "too many open files" in error and "ulimit -n" in error


def test_running_out_of_memory_on_the_cpu_is_not_sent_to_the_cpu(monkeypatch):
    monkeypatch.setattr(numpy_backend.NumpyBackend, "allocate", lambda *_: np.empty(1 << 60, "u1"))
    error = call("aggregate", put("in.npy", BATCHES[0]), status=1).err
    assert "out of memory" in error and "--threads" in error and "--device" not in error


def test_torch_running_out_of_memory_on_the_cpu_is_not_either(monkeypatch):
    monkeypatch.setattr(TorchOps, "sum_steps", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    error = call(
        "aggregate", put("in.npy", BATCHES[0]), "-m", "sum", "--backend", "torch", "--device", "cpu", status=1
    ).err
    assert "out of memory" in error and "--threads" in error and "--device" not in error


def test_no_rows_of_very_many_steps_take_no_memory():
    steps, limit = 100_000_000_000, 4 << 30
    shapes = {"a": [0, steps, 8], "b": [0, 3, 8], "a_attention_mask": [0, steps]}
    header = json.dumps({name: {"dtype": "F32", "shape": x, "data_offsets": [0, 0]} for name, x in shapes.items()})
    Path("in").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    modest = partial(resource.setrlimit, resource.RLIMIT_DATA, (limit, limit))
    for command, shape in [
        ("fuse --hidden-dim 8 --attention --query b", [0, 3, 8]),
        ("fuse --hidden-dim 8 --no-mask", [0, steps, 8]),
        ("aggregate --mode weighted-mean,std", [0, 32]),
        ("aggregate --mode sequence --merge", [0, steps, 16]),
    ]:
        assert (
            spawn(*command.split(), "in", "-o", OUT, "--json", preexec_fn=modest).lines[0]["result"]["shape"] == shape
        )
    assert "--mode average" in spawn("inspect", "in", "--stats", preexec_fn=modest).out
