"""Standard input and output, process substitution, and readers that go away."""

import json
import os
import pty
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import reference
from conftest import FUSECLI, call, spawn
from reference import assert_close, load, random_mask, random_tensors, random_weights, recorded, save, weights_flags
from test_batches import assert_average_of, contents, make_inputs

INPUT = "in/x.safetensors"


@pytest.fixture(autouse=True)
def one_input(in_empty_folder, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    make_inputs("in", ["x"], rows=4000)  # its result too is more than a pipe holds


def shell(script, status=0):
    script = f'fusecli() {{ {shlex.join(FUSECLI)} "$@"; }}; {script}'
    done = subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr and "This is a bug" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize(
    "arguments",
    [
        f"- -o out.safetensors < {INPUT}",
        f"/dev/stdin -o out.safetensors < <(cat {INPUT})",
        f"<(gzip -c {INPUT} | gunzip) -o out.safetensors",
        f"{INPUT} -o - | cat > out.safetensors",
        f"{INPUT} -o /dev/stdout > out.safetensors",
        f"{INPUT} -o >(cat > out.safetensors); wait $!",
    ],
)
def test_a_pipe_serves_as_a_file(arguments):
    shell(f"mkdir spool; TMPDIR=spool fusecli aggregate --mode average {arguments}")
    assert_average_of(INPUT, "out.safetensors")
    assert not os.listdir("spool")


def test_a_piped_npy_is_known_by_its_content():
    np.save("x.npy", values := load(INPUT)["a"])
    spawn("aggregate", "-", input=Path("x.npy").read_bytes())
    assert_close(load("stdin.aggregated.safetensors")["aggregated"], values[:, -1])


def test_padding_passes_from_fuse_to_aggregate():
    features, mask, weights = random_tensors(a=(5, 7, 4), b=(5, 3, 6)), random_mask((5, 7)), random_weights([4, 6], 8)
    save("masked.safetensors", features | {"a_attention_mask": mask})
    flags = " ".join(map(str, weights_flags(weights, 2, "ab", "a")))
    shell(f"fusecli fuse masked.safetensors {flags} -o - | fusecli aggregate - --mode average -o out.safetensors")
    fused, _ = reference.fuse(list(features.values()), weights, heads=2, masks=[mask, None])
    assert_close(load("out.safetensors")["aggregated"], reference.aggregate([fused], "average", [mask]))


def test_reports_make_way_for_the_tensors():
    done = shell(f"fusecli aggregate {INPUT} -o - --json > out.safetensors")
    assert json.loads(done.stderr)["output"] == "-"
    assert load("out.safetensors")["aggregated"].shape == (4000, 10)


def test_pipes_can_be_joined_under_aliases():
    shell(f"fusecli aggregate --join p=<(cat {INPUT}) q=- --features q/b,p/a -o out.safetensors < {INPUT}")
    assert [column["feature"] for column in recorded()["columns"]] == ["q/b", "p/a"]


def test_a_batch_can_be_merged_into_a_pipe():
    shell(f"fusecli aggregate {INPUT} <(cat {INPUT}) --merge -o - | cat > out.safetensors")
    assert load("out.safetensors")["aggregated"].shape == (8000, 10)


def test_resume_never_takes_one_pipe_for_another():
    for path in make_inputs("in", ["p", "q"]):
        spawn("aggregate", "-", "--mode", "average", "--resume", "-o", "out.safetensors", input=path.read_bytes())
    assert_average_of("in/q.safetensors", "out.safetensors")


@pytest.mark.parametrize(("length", "message"), [(0, "empty"), (1000, "truncated")])
def test_a_pipe_that_ends_early_is_called_what_it_is(length, message):
    ran = spawn("aggregate", "-", "-o", "-", input=Path(INPUT).read_bytes()[:length], status=1)
    assert message in ran.err and ran.out == ""


def test_a_job_that_fails_late_sends_nothing_down_the_pipe():
    tensors = load(INPUT)
    tensors["a"][-1] = np.nan
    assert spawn("aggregate", save(INPUT, tensors), "-o", "-", status=1).out == ""


def test_a_file_on_standard_input_is_never_overwritten():
    before = contents("in")
    with open(INPUT) as file:
        spawn("aggregate", "-", "-o", INPUT, "--force", stdin=file, status=1)
    assert contents("in") == before


@pytest.mark.parametrize("arguments", [f"{INPUT} -o -", INPUT, "in -o out", "in -o out --json", "in --merge -o -"])
def test_a_closed_pipe_ends_the_run_silently(arguments):
    make_inputs("in", range(40))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        done = subprocess.run([*FUSECLI, "aggregate", *arguments.split()], stdout=stdout, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
    assert not list(Path().rglob("*.partial"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
@pytest.mark.parametrize("arguments", [f"{INPUT} -o -", "in -o out --json"])
def test_standard_output_on_a_full_disk_is_an_error(arguments):
    assert "no space left" in shell(f"fusecli aggregate {arguments} > /dev/full", status=1).stderr.lower()


def test_a_quiet_run_needs_no_standard_streams():
    shell(f"fusecli aggregate {INPUT} --mode average -o out.safetensors --quiet <&- >&-")
    assert_average_of(INPUT, "out.safetensors")


@pytest.mark.parametrize(("stream", "arguments"), [("stdin", ["-"]), ("stdout", [INPUT, "-o", "-"])])
def test_a_terminal_is_not_taken_for_a_pipe(stream, arguments):
    screen, terminal = pty.openpty()
    with open(screen), open(terminal):
        command = [*FUSECLI, "aggregate", *arguments]
        done = subprocess.run(command, stderr=subprocess.PIPE, timeout=120, **{stream: terminal})
    assert done.returncode == 2 and b"terminal" in done.stderr


@pytest.mark.parametrize("arguments", ["- -", "- --files-from -"])
def test_standard_input_is_read_once(arguments):
    assert "twice" in call("aggregate", *arguments.split(), "-o", "out", status=2).err
