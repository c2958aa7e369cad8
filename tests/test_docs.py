"""The docs' examples run, and the docs and the code agree. Blocks fenced as `bash` need more than the sample data."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, call
from reference import aggregate, assert_close

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = ["cli", "learning", "aggregate", "fusion", "batch", "engine", "rows", "backends", "files", "base"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def sample_data():
    shutil.copytree(ROOT / "sample_data", "sample_data")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_shell_examples_run(page, sample_data):
    script = "\n".join(blocks(page, "sh"))
    if "jq " in script and not shutil.which("jq"):
        pytest.skip("jq isn't installed")
    Path("bin").mkdir()
    Path("bin/fusecli").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m fusecli "$@"\n')
    Path("bin/fusecli").chmod(0o755)
    environment = os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_recipe_for_a_folder_and_its_labels(sample_data):
    call(*blocks(ROOT / "docs/tables.md", "sh")[0].split()[1:])
    table, labels = pd.read_parquet("digits.parquet"), pd.read_csv("sample_data/labels.csv", dtype={"id": str})
    assert list(table) == ["id", "aggregated", "digit"] and list(table.id) == sorted(labels.id)
    assert dict(zip(table.id, table.digit, strict=True)) == dict(zip(labels.id, labels.digit, strict=True))
    images = np.stack([np.load(f"sample_data/digits/{name}.npy") for name in table.id])
    assert_close(np.stack(table.aggregated), aggregate([images], "average,max"))


@pytest.mark.parametrize("code", blocks(ROOT / "docs/python.md", "python"))
def test_python_examples_run(code):
    exec(code, {})


def test_the_readme_shows_the_real_reports(sample_data):
    def without_timing(report):
        return [line for line in report.strip().splitlines() if not line.startswith("numpy on cpu")]

    shown = blocks(ROOT / "README.md", "console")
    assert shown
    for block in shown:
        command, report = block.split("\n", 1)
        assert without_timing(call(*command.split()[2:]).out) == without_timing(report)


@pytest.mark.parametrize("command", ["aggregate", "fuse", "inspect", "import-weights", "fit", "probe", "diff"])
def test_every_option_is_documented(command):
    manual = " ".join(page.read_text() for page in PAGES)
    options = set(re.findall(r"--[a-z][a-z-]+(?=\s)", call(command, "--help").out)) - {
        "--null",
        "--output",
        "--version",
    }
    assert len(options) > 1
    assert [option for option in options if option not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not heading or f"# {heading.replace('-', ' ')}\n" in linked.read_text().lower()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down_the_architecture_table(layer):
    above = {f"fusecli.{name}" for name in LAYERS[: LAYERS.index(layer)]}
    above |= {"typer", "rich"} if layer != "cli" else set()
    above |= {"fusecli.fusion"} if layer == "aggregate" else set()
    for path in (ROOT / "fusecli" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            assert not [name for name in names if f"{name}.".startswith(tuple(f"{top}." for top in above))], path
