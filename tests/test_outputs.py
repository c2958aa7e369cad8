"""What a result records, and which files a run may replace."""

import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import call, spawn
from reference import aggregate, assert_close, load, random_tensors, recorded, save

SCALES = random_tensors(a=(3, 6, 4), b=(3, 2, 5))
OUT = Path("out.safetensors")
COMMANDS = [pytest.param(["aggregate"], id="aggregate"), pytest.param(["fuse", "--hidden-dim", 8], id="fuse")]


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    save("in.safetensors", SCALES)


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(*arguments, status=1):
    """The message of a run that must fail and change nothing."""
    before = snapshot()
    message = call(*arguments, status=status).err
    assert snapshot() == before
    return message


def assert_is_result(path):
    assert_close(load(path)["aggregated"], aggregate(SCALES.values()))


def test_a_result_records_where_it_came_from():
    call("aggregate", os.path.abspath("in.safetensors"), "--mode", "mean,max", "-o", "deep/er/out.safetensors")
    record, status = recorded("deep/er/out.safetensors"), os.stat("in.safetensors")
    assert (record["format"], record["operation"], record["options"]["modes"]) == (1, "aggregate", ["average", "max"])
    assert record["sources"] == [
        {"path": "../../in.safetensors", "size": status.st_size, "mtime_ns": status.st_mtime_ns}
    ]
    assert [(part["mode"], part["feature"], part["start"], part["stop"]) for part in record["columns"]] == [
        ("average", "a", 0, 4),
        ("average", "b", 4, 9),
        ("max", "a", 9, 13),
        ("max", "b", 13, 18),
    ]


def test_a_source_is_recorded_as_seen_from_where_the_result_really_lies():
    os.makedirs("disk/results")
    os.symlink("disk/results", "link")
    call("aggregate", "in.safetensors", "-o", "link/out.safetensors")
    assert recorded("link/out.safetensors")["sources"][0]["path"] == "../../in.safetensors"


@pytest.mark.parametrize(("record", "message"), [('{"format": 2}', "Upgrade"), ("{", "damaged"), ("[]", "damaged")])
def test_a_record_that_cannot_be_understood_is_an_error(record, message):
    assert message in refused("aggregate", save("new.safetensors", SCALES, {"fusecli": record}))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_same_command_gives_the_same_bytes(command):
    spawn(*command, "in.safetensors", "-o", OUT, env=os.environ | {"PYTHONHASHSEED": "1"})
    piped = spawn(*command, "in.safetensors", "-o", "-", env=os.environ | {"PYTHONHASHSEED": "2"})
    assert piped.out.encode(errors="surrogateescape") == OUT.read_bytes()
    assert "wrote standard output" in piped.err


def test_names_of_files_and_tensors():
    os.mkdir("folder")
    call("aggregate", shutil.copy("in.safetensors", "folder/run.1.safetensors"))
    call("fuse", "in.safetensors", "--hidden-dim", 8, "--output-name", "mixed")
    call("aggregate", "in.safetensors", "-o", "new/")
    assert_is_result("run.1.aggregated.safetensors")
    assert_is_result("new/in.safetensors")
    assert list(load("in.fused.safetensors")) == ["mixed"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_files_have_the_permissions_that_the_umask_gives(umask, mode):
    spawn("fuse", "in.safetensors", "--hidden-dim", 8, "-o", OUT, "--save-weights", "w", umask=umask)
    assert {os.stat(path).st_mode & 0o777 for path in (OUT, "w")} == {mode}


@pytest.mark.parametrize("link", [os.link, os.symlink, None])
def test_an_input_is_never_overwritten(link):
    if link:
        link("in.safetensors", OUT)
    assert "never overwritten" in refused("aggregate", "in.safetensors", "-o", OUT if link else ".", "--force")


def test_an_input_redirected_to_standard_input_is_never_overwritten():
    before = snapshot()
    with open("in.safetensors", "rb") as file:
        ran = spawn("aggregate", "-", "-o", "in.safetensors", "--force", stdin=file, status=1)
    assert "never overwritten" in ran.err and snapshot() == before


@pytest.mark.parametrize(
    "command",
    [
        "fuse in.safetensors --weights fusion.weights.safetensors -o fusion.weights.safetensors",
        "fuse in.safetensors -o fusion.weights.safetensors",
        "fuse in.safetensors --hidden-dim 8 --save-weights in.safetensors",
        "import-weights fusion.weights.safetensors -o ./fusion.weights.safetensors",
        "aggregate set.safetensors.index.json -o in.safetensors",
        "aggregate in.fused.safetensors -o in.fused.safetensors",
        "aggregate in.safetensors in.fused.safetensors --merge -o in.fused.safetensors",
    ],
)
def test_weights_shards_and_earlier_results_are_inputs_too(command):
    call("fuse", "in.safetensors", "--hidden-dim", 8, "--save-weights", "fusion.weights.safetensors")
    Path("set.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "in.safetensors"}}))
    assert "never overwritten" in refused(*command.split(), "--force")


@pytest.mark.parametrize("named", [True, False], ids=["named", "default-name"])
@pytest.mark.parametrize("kept", [None, -10, 60, 0], ids=["whole", "cut-in-data", "cut-in-header", "empty"])
def test_an_earlier_result_is_replaced(kept, named):
    path, flags = (OUT, ["-o", OUT]) if named else (Path("in.aggregated.safetensors"), [])
    call("fuse", save("other", SCALES) if named else "in.safetensors", "--hidden-dim", 8, "-o", path)
    path.write_bytes(path.read_bytes()[:kept])
    call("aggregate", "in.safetensors", *flags)
    assert_is_result(path)


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda: OUT.write_text("notes"), id="text"),
        pytest.param(lambda: save(OUT, SCALES, {"format": "pt"}), id="tensors"),
        pytest.param(lambda: call("fuse", "in.safetensors", "--hidden-dim", 8, "--save-weights", OUT), id="weights"),
    ],
)
def test_any_other_file_needs_force(write):
    write()
    assert "--force" in refused("aggregate", "in.safetensors", "-o", OUT)
    assert "--force" in refused("aggregate", "in.safetensors", "-o", OUT, "--dry-run")
    call("aggregate", "in.safetensors", "-o", OUT, "--force")
    assert_is_result(OUT)


def test_an_npy_file_records_nothing_so_it_needs_force():
    np.save("out.npy", SCALES["a"])
    assert "--force" in refused("aggregate", "in.safetensors", "-o", "out.npy")


def test_a_loop_over_files_of_one_name_cannot_keep_only_its_last_result():
    os.mkdir("other")
    call("aggregate", "in.safetensors")
    message = refused("aggregate", save("other/in.safetensors", SCALES))
    assert "another input (in.safetensors)" in message and "--force" in message


def test_a_result_still_knows_its_source_after_both_have_moved(monkeypatch):
    call("aggregate", "in.safetensors", "--mode", "max")
    for name in os.listdir():
        os.renames(name, f"moved/{name}")
    monkeypatch.chdir("moved")
    call("aggregate", "../moved/in.safetensors")
    assert_is_result("in.aggregated.safetensors")


def test_a_result_is_written_behind_a_symbolic_link():
    os.mkdir("disk")
    OUT.symlink_to("disk/real.safetensors")
    for mode in ("max", "last"):
        call("aggregate", "in.safetensors", "--mode", mode, "-o", OUT)
    assert OUT.is_symlink() and os.listdir("disk") == ["real.safetensors"]
    assert_is_result("disk/real.safetensors")


def test_a_hard_linked_copy_of_an_earlier_result_keeps_its_values():
    call("aggregate", "in.safetensors", "-o", OUT)
    os.link(OUT, "backup")
    call("aggregate", "in.safetensors", "--mode", "max", "-o", OUT)
    assert_is_result("backup")


@pytest.mark.parametrize("output", ["new/out.safetensors", "new/", "-"])
def test_a_dry_run_reports_and_writes_nothing(output):
    flags = ["--hidden-dim", 8, "--save-weights", "new/w", "--dry-run", "-o", output]
    before, ran = snapshot(), call("fuse", "in.safetensors", *flags)
    assert "would write" in (ran.err if output == "-" else ran.out)
    assert snapshot() == before


def test_a_job_that_fails_midway_leaves_the_earlier_result():
    call("aggregate", "in.safetensors", "-o", OUT)
    assert "NaN" in refused("aggregate", save("in.safetensors", {"a": SCALES["a"] * np.nan}), "-o", OUT)


@pytest.mark.parametrize("rows", [20, 2000], ids=["while-writing", "while-reserving"])
def test_a_full_disk_leaves_the_earlier_result(rows):
    call("aggregate", "in.safetensors", "-o", OUT)
    save("in.safetensors", random_tensors(a=(rows, 1, 200)))
    before = snapshot()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    ran = spawn("aggregate", "in.safetensors", "-o", OUT, status=1, preexec_fn=limit_files)
    assert f"{OUT}: can't be written: file too large" in ran.err
    assert snapshot() == before


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--keep b --output-name b", 1, "name is taken"),
        ("--attention --output-name attention", 1, "name is taken"),
        ("--output-name __metadata__", 2, "--output-name"),
        ("-o out.pt", 2, ".safetensors, .npy"),
        ("-o in.safetensors/out.safetensors", 1, "not a directory"),
        ("-o w --save-weights ./w", 2, "one file"),
        ("in.npy -o out", 1, "two inputs"),
    ],
)
def test_names_that_clash(flags, status, message):
    np.save("in.npy", SCALES["a"])
    assert message in refused("fuse", "in.safetensors", "--hidden-dim", 8, *flags.split(), status=status)


@pytest.mark.parametrize("flags", ["--save-weights in.fused.safetensors", "-o out/ --save-weights out/in.safetensors"])
def test_saved_weights_never_take_the_place_of_the_result(flags):
    ran = call("fuse", "in.safetensors", "--hidden-dim", 8, *flags.split(), status=2)
    assert "one file" in ran.err and os.listdir() == ["in.safetensors"]
