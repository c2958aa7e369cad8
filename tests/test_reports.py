"""What the commands print, and their exit statuses."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FUSECLI, call, spawn, watch
from reference import random_tensors, random_weights, save

FEATURES = random_tensors(a=(3, 6, 4), b=(3, 2, 5))
COMMANDS = ["aggregate", "fuse", "inspect", "import-weights", "fit", "probe", "diff"]
ODD_NAMES = {"layer[i].w": "layer[i].w", "[/bold]": "[/bold]", ":smile:": ":smile:", "a\x1b[2J\n": r"a\x1b[2J\n"}


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    save("in.safetensors", FEATURES | {"a_lengths": np.array([6, 1, 3]), "ids": np.arange(3), "step": np.array(9)})


def lines_of(text):
    """Without the styles and the alignment."""
    return [" ".join(line.split()) for line in re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines() if line.strip()]


def test_the_shape_report_of_aggregate():
    ran = call("aggregate", "in.safetensors", "--mode", "mean", "--keep", "ids", "--dtype", "float16")
    *lines, speed = lines_of(ran.out)
    assert lines == [
        "aggregate: average in.safetensors",
        "scale a (batch 3, time 6, units 4) F32 masked by a_lengths",
        "scale b (batch 3, time 2, units 5) F32 no mask",
        "lengths a_lengths (batch 3) I64 for a",
        "result aggregated (batch 3, units 9) F16",
        "kept ids (batch 3) I64",
        "left out: step",
        "wrote in.aggregated.safetensors",
    ]
    assert re.fullmatch(r"numpy on cpu, \d+ B in .+s \(.+B/s\)", speed) and not ran.err


def test_the_shape_report_of_fuse():
    lines = lines_of(call("fuse", "in.safetensors", "--hidden-dim", 16, "--query", "b", "--attention").out)
    assert {
        "key a (batch 3, tokens 6, width 4) F32 masked by a_lengths",
        "query b (batch 3, tokens 2, width 5) F32 no mask",
        "result fused (batch 3, tokens 2, hidden 16) F32",
        "also attention (batch 3, queries 2, keys 6) F32",
        "weights: seed 0, untrained",
    } <= set(lines)
    assert any(line.startswith("attention to a 100.0%") for line in lines)


def test_the_report_says_when_attention_is_constant():
    assert "constant" in call("fuse", save("x", random_tensors(a=(3, 4), b=(3, 5))), "--hidden-dim", 8).out


@pytest.mark.parametrize("columns", [40, 140])
def test_a_terminal_of_any_width_shows_whole_names(columns):
    name = "model.encoder.layers.11.final_layer_norm.output"
    command = [*FUSECLI, "aggregate", save("x", {name: FEATURES["a"]})]
    assert name in watch(command, "stdout", COLUMNS=str(columns)).decode()


def test_a_json_line():
    (line,) = call("aggregate", "in.safetensors", "--features", "b", "-o", "out.safetensors", "--json").lines
    promised = {
        "input": "in.safetensors",
        "output": "out.safetensors",
        "status": "ok",
        "backend": "numpy",
        "device": "cpu",
        "features": [{"name": "b", "shape": [3, 2, 5], "dtype": "F32"}],
        "result": {"name": "aggregated", "shape": [3, 5], "dtype": "F32"},
    }
    assert {key: line[key] for key in promised} == promised and isinstance(line["seconds"], float)


def test_each_json_status():
    runs = [(["--dry-run"], 0), ([], 0), (["--resume"], 0), (["--mode", "flatten"], 1)]
    lines = [call("aggregate", "in.safetensors", "--json", *flags, status=status).lines[0] for flags, status in runs]
    assert [line["status"] for line in lines] == ["planned", "ok", "skipped", "failed"]
    assert ["--pad" in line.get("error", "") for line in lines] == [False, False, False, True]


def test_quiet_prints_only_failures():
    assert call("fuse", "in.safetensors", "--hidden-dim", 8, "--save-weights", "w", "--quiet") == (0, "", "")
    assert call("import-weights", "w", "-o", "copy", "--quiet") == (0, "", "")
    assert call("aggregate", "in.safetensors", "w", "-o", "out", "--quiet", "--dry-run", status=1).out == ""
    assert "gone" in call("aggregate", "gone", "--quiet", status=1).err


def test_version():
    assert call("--version").out == f"fusecli {version('fusecli')}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_uses_listed_options(command):
    assert command in call("--help").out
    options, example = " ".join(lines_of(call(command, "--help").out)).split("Example: ")
    assert example.startswith(f"fusecli {command} ")
    assert set(re.findall(r"--[\w-]+", example)) <= set(options.split())


@pytest.mark.parametrize(
    ("typed", "offered"), [("f", {"fuse", "fit"}), ("fuse --hi", {"--hidden-dim"}), ("fuse --backend nu", {"numpy"})]
)
def test_shell_completion(typed, offered):
    request = {"_FUSECLI_COMPLETE": "complete_bash", "COMP_WORDS": f"fusecli {typed}"}
    assert set(spawn(env=os.environ | request | {"COMP_CWORD": str(len(typed.split()))}).out.split()) == offered


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        ("aggregate gone.safetensors", 1, "gone.safetensors"),
        ("aggregate in.safetensors --features c", 1, "--features"),
        ("aggregate in.safetensors --device cuda:99", 1, "cuda"),
        ("aggregate", 2, "no input"),
        ("aggregate gone.safetensors --mode median", 2, "median"),
        ("aggregate gone.safetensors --device tpu", 2, "tpu"),
        ("aggregate gone.safetensors --threads 0", 2, "--threads"),
        ("fuse gone.safetensors --hiden-dim 8", 2, "--hidden-dim"),
        ("agregate", 2, "aggregate"),
    ],
)
def test_exit_statuses(arguments, status, named):
    ran = call(*arguments.split(), status=status)
    assert named in " ".join(lines_of(ran.err)) and not ran.out


@pytest.mark.parametrize("arguments", ["aggregate", "aggregate --json", "aggregate -o -", "inspect"])
def test_a_closed_pipe_ends_the_run_silently(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*FUSECLI, *arguments.split(), "in.safetensors"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    "arguments", ["aggregate", "aggregate --features c", "fuse --hidden-dim 8 --attention", "inspect --stats"]
)
@pytest.mark.parametrize("name", ODD_NAMES.keys(), ids=["index", "markup", "emoji", "control"])
def test_names_are_printed_as_text(name, arguments):
    path = save(name.replace("/", ""), {"0": FEATURES["a"], name: FEATURES["b"]}, {name: name})
    printed = "".join(call(*arguments.split(), path, status=1 if "--features" in arguments else 0)[1:])
    assert ODD_NAMES[name] in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "arguments",
    ["aggregate données --json", "fuse données --attention --hidden-dim 8", "aggregate --files-from list -o out"],
)
def test_names_beyond_ascii_in_an_ascii_locale(arguments):
    save("données", {"é": FEATURES["a"], "画像": FEATURES["b"]})
    Path("list").write_text("données\n", "utf-8")
    ran = spawn(*arguments.split(), env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert r"\u753b\u50cf" in ran.out


def imports(log):
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


@pytest.mark.parametrize("command", ["aggregate", "fuse", "inspect"])
def test_a_small_job_never_imports_torch(command):
    torch.save({name: torch.tensor(values) for name, values in random_weights([4, 5], 8).items()}, "last.ckpt")
    settings = ["--features", "a,b", "--query", "a", "--heads", 2]
    call("import-weights", "last.ckpt", *settings, "-o", "fusion.weights.safetensors")
    loaded = imports(spawn(command, "in.safetensors", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).err)
    assert "numpy" in loaded and not loaded & {"torch", "matplotlib", "dask"}


def test_importing_the_package_does_not_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", "import fusecli"], capture_output=True, text=True)
    assert "fusecli" in imports(done.stderr) and "torch" not in imports(done.stderr)
