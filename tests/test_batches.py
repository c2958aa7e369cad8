"""Many inputs in one run: finding them, where their results go, failures, resuming, and what is printed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from conftest import FUSECLI, call, spawn, watch
from reference import assert_close, load, random_tensors, random_weights, save, weights_flags

from fusecli.fusion import plan as fuse

AVERAGE = ["aggregate", "--mode", "average"]
FUSE = ["fuse", "--hidden-dim", 8, "--heads", 2]
both_commands = pytest.mark.parametrize("command", [AVERAGE, FUSE], ids=["aggregate", "fuse"])


def make_inputs(folder, stems, rows=2, steps=3):
    """A file of its own values for each stem, with the features a and b."""
    paths = [Path(folder, f"{stem}.safetensors") for stem in stems]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Path(save("new", random_tensors(seed, a=(rows, steps, 4), b=(rows, steps, 6)))).rename(path)
    return paths


def contents(folder):
    """Every file under `folder`, hidden ones too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stems_in(folder):
    return {name.removesuffix(".safetensors") for name in contents(folder)}


def statuses(ran):
    return {Path(line["input"]).stem: line["status"] for line in ran.lines}


def assert_average_of(source, result):
    tensors = load(source)
    assert_close(load(result)["aggregated"], reference.aggregate([tensors["a"], tensors["b"]], "average"))


@pytest.mark.parametrize(
    ("inputs", "mirrored"),
    [
        (["in"], {"x": "x", "p/y": "p/y", "q/y": "q/y"}),
        (["in/p"], {"y": "p/y"}),
        (["in/p/", "./in/q"], {"p/y": "p/y", "q/y": "q/y"}),
        (["in/p/y.safetensors", "in/q/y.safetensors"], {"p/y": "p/y", "q/y": "q/y"}),
        (["in/x.safetensors", "in/q"], {"x": "x", "q/y": "q/y"}),
    ],
)
def test_results_mirror_the_inputs_paths(inputs, mirrored):
    make_inputs("in", ["x", "p/y", "q/y"])
    call(*AVERAGE, *inputs, "-o", "out")
    assert stems_in("out") == set(mirrored)
    for result, source in mirrored.items():
        assert_average_of(f"in/{source}.safetensors", f"out/{result}.safetensors")


def test_a_folder_is_searched_in_natural_order_for_inputs_alone():
    make_inputs("in", ["10", "2", "sub/1", "w.weights", "2.aggregated", "2.fused"])
    Path("in/notes.txt").write_text("not tensors")
    Path("in/sub/up").symlink_to("..")
    for _ in range(2):  # the second run meets the first one's results
        ran = call(*AVERAGE, "in", "-o", "in/out", "--json")
        assert [line["input"] for line in ran.lines] == [f"in/{stem}.safetensors" for stem in ("2", "10", "sub/1")]


@pytest.mark.parametrize(
    ("text", "flags"),
    [("{}\n{}", []), ("\r\n{}\r\n\r\n{}\r\n", []), ("{}\r{}\r", []), ("\ufeff{}\n \n{}\n", []), ("{}\0{}\0", ["-0"])],
)
def test_a_list_gives_the_inputs_in_its_order(text, flags):
    paths = make_inputs("in", ["z z", "a"])
    Path("list").write_bytes(text.format(*paths).encode())
    ran = call(*AVERAGE, "--files-from", "list", *flags, "-o", "out", "--json")
    assert [line["output"] for line in ran.lines] == ["out/z z.safetensors", "out/a.safetensors"]


def test_a_list_of_one_is_still_a_batch():
    Path("list").write_text(str(*make_inputs("in", ["x"])))
    call(*AVERAGE, "--files-from", "list", "-o", "out")
    assert stems_in("out") == {"x"}


@pytest.mark.parametrize("given_as", ["arguments", "folder", "list"])
def test_odd_file_names(given_as):
    stems = ["a b", "new\nline", "[bold]x[1]", "-dash", "*", "k=v", "é字", "\x1b[31m", "v1.2", "x" * 243]
    stems += [os.fsdecode(b"\xff")] * (sys.platform == "linux")
    names = [path.name for path in make_inputs("in", stems)]
    inputs = {"arguments": ["--", *names], "folder": ["."], "list": ["--files-from", "-", "-0"]}[given_as]
    ran = spawn(*AVERAGE, "-o", "../out", "--json", *inputs, cwd="in", input=os.fsencode("\0".join(names)))
    assert statuses(ran) == dict.fromkeys(stems, "ok")
    assert stems_in("out") == set(stems)
    assert statuses(call(*AVERAGE, "in", "-o", "out", "--json", "--resume")) == dict.fromkeys(stems, "skipped")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in", 2, "-o FOLDER"),
        ("in -o all.safetensors", 2, "--merge"),
        ("in -o -", 2, "-o FOLDER"),
        ("in -o blank", 1, "this is a file"),
        ("in -o in --force", 1, "never overwritten"),
        ("in in/x.npy -o out", 1, "two inputs"),
        ("in empty -o out", 1, "holds no file of tensors"),
        ("--files-from blank -o out", 1, "names no file"),
        ("--files-from missing -o out", 1, "no such file"),
        ("--files-from nul -o out", 1, "-0"),
        ("in -0 -o out", 2, "--files-from"),
        ("in -o out --shard 2/2", 2, "from 0"),
        ("in -o out --shard 1", 2, "I/N"),
        ("in -o out --jobs 0", 2, "--jobs"),
    ],
)
def test_a_batch_that_cannot_work_is_refused_before_it_starts(arguments, status, message):
    make_inputs("in", ["a", "x"])
    np.save("in/x.npy", np.ones((2, 3, 4), "f4"))
    Path("empty").mkdir()
    Path("blank").write_text("\n")
    Path("nul").write_text("in/a.safetensors\0")
    before = contents(".")
    assert message in call(*AVERAGE, *arguments.split(), status=status).err
    assert contents(".") == before


def test_results_of_another_folder_are_kept_unless_forced():
    make_inputs("monday", ["x"])
    make_inputs("tuesday", ["y", "x"])
    call(*AVERAGE, "monday", "-o", "out")
    assert statuses(call(*AVERAGE, "tuesday", "-o", "out", "--json", status=1)) == {"x": "failed", "y": "ok"}
    assert_average_of("monday/x.safetensors", "out/x.safetensors")
    call(*AVERAGE, "tuesday", "-o", "out", "--force")
    assert_average_of("tuesday/x.safetensors", "out/x.safetensors")


SPOILERS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "web page": lambda path: path.write_text("<!DOCTYPE html><html>Not found</html>"),
    "no features": lambda path: save(path, {"ids": np.arange(2)}),
    "nan": lambda path: save(path, load(path) | {"a": np.full((2, 3, 4), np.nan, "f4")}),
    "dangling link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "link to itself": lambda path: (path.unlink(), path.symlink_to(path.name)),
    "folder at its output": lambda path: Path("out/a", path.name).mkdir(parents=True),
    "file at its output's folder": lambda path: (Path("out").mkdir(), Path("out/a").touch()),
}


@both_commands
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_one_bad_file_fails_alone(command, spoiler):
    SPOILERS[spoiler](make_inputs("in", ["a/bad", "x", "y"])[0])
    ran = call(*command, "in", "-o", "out", "--json", status=1)
    assert statuses(ran) == {"bad": "failed", "x": "ok", "y": "ok"}
    assert "bad.safetensors" in ran.lines[0]["error"] and "bad.safetensors" in ran.err
    assert stems_in("out") - {"a"} == {"x", "y"}


def test_a_named_pipe_in_a_folder_is_not_waited_for():
    make_inputs("in", ["x"])
    os.mkfifo("in/pipe.safetensors")
    command = [*FUSECLI, *AVERAGE, "in", "-o", "out"]
    subprocess.run(command, capture_output=True, timeout=120)
    assert stems_in("out") == {"x"}


def test_fail_fast_starts_nothing_after_a_failure():
    make_inputs("in", range(4))[1].write_bytes(b"")
    ran = call(*AVERAGE, "in", "-o", "out", "--fail-fast", "--jobs", 1, status=1)
    assert "4 jobs: 1 done, 1 failed, 2 not run" in ran.out
    assert stems_in("out") == {"0"}


def test_fail_fast_stops_the_workers_too():
    for path in make_inputs("in", range(100))[:10]:
        path.write_bytes(b"")
    ran = spawn(*AVERAGE, "in", "-o", "out", "--fail-fast", "--jobs", 2, "--json", status=1)
    assert [line["status"] for line in ran.lines] == ["failed"]
    assert not contents("out")


@both_commands
def test_resume_redoes_just_what_changed(command):
    stems = ["same", "touched", "resized", "lost", "cut", "emptied"]
    _, touched, resized, *_ = make_inputs("in", stems)
    call(*command, "in", "-o", "out")
    untouched, before = Path("out/same.safetensors").stat(), resized.stat()
    os.utime(touched, (1, 1))
    make_inputs("in", ["resized", "new"], rows=5)
    os.utime(resized, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.remove("out/lost.safetensors")
    os.truncate("out/cut.safetensors", untouched.st_size - 16)
    os.truncate("out/emptied.safetensors", 0)

    ran = call(*command, "in", "-o", "out", "--resume", "--json")
    assert statuses(ran) == dict.fromkeys([*stems, "new"], "ok") | {"same": "skipped"}
    assert Path("out/same.safetensors").stat().st_ino == untouched.st_ino
    call(*command, "in", "-o", "afresh")
    assert contents("out") == contents("afresh")


@pytest.mark.parametrize(
    ("command", "flags", "status"),
    [
        *(
            (AVERAGE, flags, "ok")
            for flags in (
                *("--mode sum", "--normalize", "--normalize-each", "--skip 1", "--features b,a", "--keep ids"),
                *("--dtype float16", "--output-name x", "--mask ids", "--padding-mask ids", "--layout time-first"),
            )
        ),
        *((FUSE, flags, "ok") for flags in ("--seed 1", "--heads 4", "--query b", "--no-residual", "--no-norm")),
        *((AVERAGE, flags, "skipped") for flags in ("--mode MEAN", "--jobs 1", "--threads 1", "--force")),
    ],
)
def test_resume_tells_the_options_that_change_a_result(command, flags, status):
    save("x.safetensors", random_tensors(a=(3, 3, 4), b=(3, 3, 4)) | {"ids": np.eye(3, dtype=int) * 2})
    arguments = [*command, "x.safetensors", "-o", "out/", "--resume", "--json"]
    call(*arguments)
    assert statuses(call(*arguments, *flags.split())) == {"x": status}


def test_resume_does_not_pass_a_result_that_only_a_dropped_flag_allowed():
    SPOILERS["nan"](*make_inputs("in", ["x"]))
    call(*AVERAGE, "in", "-o", "out", "--allow-nonfinite")
    assert statuses(call(*AVERAGE, "in", "-o", "out", "--resume", "--json", status=1)) == {"x": "failed"}


def test_resume_follows_the_weights_values():
    make_inputs("in", ["x"])
    for seed, status in [(0, "ok"), (0, "skipped"), (1, "ok")]:
        flags = weights_flags(random_weights([4, 6], 8, seed=seed), 2, "ab", "a")
        assert statuses(call("fuse", "in", *flags, "-o", "out", "--resume", "--json")) == {"x": status}


def test_resume_survives_moving_inputs_and_results_together():
    make_inputs("old/in", ["x"])
    call(*AVERAGE, "old/in", "-o", "old/out")
    shutil.move("old", "moved")
    ran = call(*AVERAGE, Path("moved/in").resolve(), "-o", "moved/out", "--resume", "--json")
    assert statuses(ran) == {"x": "skipped"}


@both_commands
def test_shards_add_up_to_the_whole_batch(command):
    make_inputs("in", ["a/0", "b/1", "a/2"])
    shards = [call(*command, "in", "-o", "out", "--shard", f"{i}/2", "--json") for i in range(2)]
    assert [list(statuses(ran)) for ran in shards] == [["0", "1"], ["2"]]
    assert not call(*command, "in", "-o", "out", "--shard", "3/4", "--json").lines
    call(*command, "in", "-o", "whole")
    assert contents("out") == contents("whole")


@both_commands
def test_workers_change_neither_bytes_nor_failures(command):
    make_inputs("in", range(80))[50].write_bytes(b"")
    make_inputs("in", ["large"], rows=600, steps=64)
    for jobs in (1, 3):
        ran = spawn(*command, "in", "-o", f"out{jobs}", "--jobs", jobs, "--json", status=1)
        assert len(ran.lines) == 81
        assert [stem for stem, status in statuses(ran).items() if status != "ok"] == ["50"]
    assert len(contents("out1")) == 80 and contents("out1") == contents("out3")


def test_weights_are_prepared_once_and_serve_every_file(monkeypatch):
    paths, weights = make_inputs("in", range(4)), random_weights([4, 6], 8)
    prepare, calls = fuse.prepare, []
    monkeypatch.setattr(fuse, "prepare", lambda *arguments: calls.append(arguments) or prepare(*arguments))
    call("fuse", "in", *weights_flags(weights, 2, "ab", "a"), "-o", "out", "--jobs", 1)
    assert len(calls) == 1
    for path in paths:
        expected, _ = reference.fuse([load(path)[name] for name in "ab"], weights, heads=2)
        assert_close(load(Path("out", path.name))["fused"], expected)


def test_new_weights_are_the_same_for_every_file_of_a_batch():
    make_inputs("in", ["x"])
    save("in/y.safetensors", random_tensors(a=(2, 3, 5), b=(2, 3, 6)))
    assert statuses(call(*FUSE, "in", "-o", "out", "--json", status=1)) == {"x": "ok", "y": "failed"}


@pytest.mark.parametrize(("flags", "status", "written"), [([], "ok", {"x"}), (["--dry-run"], "planned", set())])
def test_a_json_line_describes_its_job(flags, status, written):
    make_inputs("in", ["x"])
    (line,) = call(*AVERAGE, "in", "-o", "out", "--json", *flags).lines
    expected = {
        "input": "in/x.safetensors",
        "output": "out/x.safetensors",
        "status": status,
        "backend": "numpy",
        "device": "cpu",
        "features": [{"name": name, "shape": [2, 3, units], "dtype": "F32"} for name, units in [("a", 4), ("b", 6)]],
        "result": {"name": "aggregated", "shape": [2, 10], "dtype": "F32"},
    }
    assert {key: line[key] for key in expected} == expected and line["seconds"] > 0
    assert stems_in("out") == written and os.path.exists("out") == bool(written)


def test_a_batch_ends_with_one_summary_and_its_failures():
    make_inputs("in", ["[red]bad\x1b[2J", *range(20)])[0].write_bytes(b"")
    call(*AVERAGE, "in/0.safetensors", "-o", "out/")
    ran = call(*AVERAGE, "in", "-o", "out", "--resume", status=1)
    assert "21 jobs: 19 done, 1 up to date, 1 failed" in ran.out and len(ran.out.splitlines()) < 15
    assert "[red]bad" in ran.err and "empty" in ran.err and "\x1b" not in ran.err
    assert call(*AVERAGE, "in", "-o", "out", "--quiet", status=1) == (1, "", ran.err)


@pytest.mark.parametrize(
    ("arguments", "terminal", "label"),
    [
        ("in -o out", True, b"of 40 jobs"),
        ("in/0.safetensors", True, b"working"),
        ("in -o out --quiet", True, None),
        ("in -o out", False, None),
    ],
)
def test_the_progress_bar_shows_on_a_terminal_only(arguments, terminal, label):
    make_inputs("in", range(40))
    at_once = "from fusecli import __main__; from fusecli.cli import progress; progress._DELAY_SECONDS = 0"
    command = [sys.executable, "-c", f"{at_once}; __main__.main()", *AVERAGE, *arguments.split()]
    shown = watch(command, "stderr", terminal, TERM="xterm")
    if label:
        assert label in shown and b"%" in shown
        assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor stays hidden"
    else:
        assert shown == b""


def test_each_shape_in_a_batch_gets_weights_prepared_for_it():
    shapes = {"1-one-key": (1, 4), "2-few-queries": (300, 1), "3-many-queries": (300, 200)}
    weights, files = random_weights([40, 40], 32), {}
    os.mkdir("in")
    for name, (keys, queries) in shapes.items():
        files[name] = random_tensors(a=(3, queries, 40), b=(3, keys, 40))
        save(f"in/{name}.safetensors", files[name])
    call("fuse", "in", *weights_flags(weights, 4, "ab", "a"), "-o", "out", "--jobs", 1)
    for name, features in files.items():
        assert_close(load(f"out/{name}.safetensors")["fused"], reference.fuse(list(features.values()), weights, 4)[0])
