"""Time fusecli beside plain scripts on fresh random shapes, and print a Markdown table with the worst ratio last.

Times are the best of the runs, with inputs in the page cache. Memory is the peak of the largest process.
Cost is fusecli's time over its time for the case before the colon. Files go under TMPDIR.
"""

import argparse
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import CASES, Case, Shapes, draw
from benchmarks.helper import in_helper
from benchmarks.tasks import TASKS, Task

PROGRAMS = {
    "fusecli": [sys.executable, "-m", "fusecli"],
    "plain": [sys.executable, "-P", str(Path(__file__).with_name("plain.py"))],
}
SCRIPTS = [sys.executable, "-P", str(Path(__file__).with_name("scripts.py"))]


class Run(NamedTuple):
    seconds: float
    megabytes: float | None = None
    failure: str = ""


class Row(NamedTuple):
    name: str
    size: str
    inputs: str
    ours: Run
    theirs: Run
    fault: str

    @property
    def speedup(self) -> float:
        return 0 if self.fault else self.theirs.seconds / self.ours.seconds


def command_line(program: str, case: Case, inputs: str, options: argparse.Namespace) -> str:
    words = [shlex.join(PROGRAMS[program]), case.command, "-" if case.piped else inputs, case.flags]
    if options.device and case.command != "inspect":
        words.append(f"--device {options.device}")
    if options.backend and program == "fusecli" and case.command in ("aggregate", "fuse"):
        words.append(f"--backend {options.backend}")
    if case.piped:
        return f"set -o pipefail; cat {inputs} | {' '.join(words)} -o - | cat > {program}/result.safetensors"
    if case.command != "inspect":
        batch = inputs == "inputs" and "--merge" not in case.flags
        words.append(f"-o {program}/{'results' if batch else 'result.safetensors'}")
    return " ".join(words)


def run_once(line: str, outputs: Path) -> Run:
    shutil.rmtree(outputs, ignore_errors=True)
    outputs.mkdir()
    with open(outputs / "printed", "w") as printed, open(outputs / "errors", "w") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(["bash", "-c", line], cwd=outputs.parent, stdout=printed, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    if status:
        print(line, (outputs / "errors").read_text(), sep="\n", file=sys.stderr)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Run(seconds, megabytes, f"{outputs.name} exited with {child.returncode}" if status else "")


def race(lines: Mapping[str, str], folder: Path, runs: int, judge: str, what: object) -> tuple[Run, Run, str]:
    """The programs take turns, so that a busy spell slows both. The module `judge` compares their results."""
    turns = [[run_once(lines[program], folder / program) for program in PROGRAMS] for _ in range(runs)]
    ours, theirs = (
        Run(min(seconds), max(megabytes), max(failures))
        for seconds, megabytes, failures in (zip(*runs, strict=True) for runs in zip(*turns, strict=True))
    )
    if failure := ours.failure or theirs.failure:
        return ours, theirs, failure
    agreed = in_helper(f"{judge}:agree", what, folder / "fusecli", folder / "plain")
    return ours, theirs, "" if agreed else "DIFFERENT"


def race_in_process(case: Case, shapes: Shapes, options: argparse.Namespace) -> tuple[Run, Run, str]:
    settings = options.seed, options.runs, options.device or "cpu"
    ours, theirs, agreed = in_helper("benchmarks.api:measure", case, shapes, *settings)
    return Run(ours), Run(theirs), "" if agreed else "DIFFERENT"


def measure(cases: Sequence[Case], size: str, options: argparse.Namespace) -> Iterator[Row]:
    by_data = defaultdict(list)
    for case in cases:
        by_data[case.data].append(case)
    for data, sharing in by_data.items():
        shapes = draw(data.family, size, options.scale, options.seed)
        with tempfile.TemporaryDirectory(prefix="fusecli-benchmarks-") as name:
            folder, inputs = Path(name), ""
            for case in sharing:
                try:
                    if case.command in ("forward", "backward"):
                        outcome = race_in_process(case, shapes, options)
                    else:
                        inputs = inputs or in_helper(
                            "benchmarks.files:write_inputs", data, shapes, options.seed, folder
                        )
                        lines = {program: command_line(program, case, inputs, options) for program in PROGRAMS}
                        outcome = race(lines, folder, options.runs, "benchmarks.files", case.command)
                except (RuntimeError, MemoryError) as error:  # one case out of memory mustn't lose the whole table
                    print(error, file=sys.stderr)
                    outcome = Run(0), Run(0), type(error).__name__
                yield Row(case.name, size, str(shapes), *outcome)


def measure_tasks(tasks: Sequence[Task], size: str, options: argparse.Namespace) -> Iterator[Row]:
    scale = options.scale * (0.01 if size == "small" else 1)
    for task in tasks:
        with tempfile.TemporaryDirectory(prefix="fusecli-benchmarks-") as name:
            nbytes = in_helper("benchmarks.task_files:write_inputs", task.inputs, scale, options.seed, Path(name))
            output = f"-o fusecli/{task.output}" if task.output else ""
            lines = {
                "fusecli": f"{shlex.join(PROGRAMS['fusecli'])} {task.command} {output}",
                "plain": f"{shlex.join(SCRIPTS)} {task.script} plain/{task.output}",
            }
            outcome = race(lines, Path(name), options.runs, "benchmarks.task_files", task)
        yield Row(task.name, size, f"{nbytes / 1e6:.0f} MB", *outcome)


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def table(rows: Sequence[Row]) -> str:
    seconds = {(row.name, row.size): row.ours.seconds for row in rows}
    head = ["Case", "Size", "Inputs", "fusecli", "script", "Speed-up", "Cost", "fusecli MB", "script MB", "Results"]
    lines = [head, ["---"] * 3 + ["--:"] * 6 + ["---"]]
    for row in sorted(rows, key=lambda row: -row.speedup):
        base = seconds.get((row.name.rpartition(":")[0], row.size))
        times = [duration(run.seconds) for run in (row.ours, row.theirs)]
        ratios = [f"{row.speedup:.2f}x" if row.speedup else "", f"{row.ours.seconds / base:.2f}x" if base else ""]
        memory = [f"{run.megabytes:.0f}" if run.megabytes else "" for run in (row.ours, row.theirs)]
        lines.append([row.name, row.size, row.inputs, *times, *ratios, *memory, row.fault or "agree"])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME-GLOB", help="such as 'fuse-*' or '*:mask'")
    parser.add_argument("--size", choices=["small", "large", "both"], default="both")
    parser.add_argument("--scale", type=float, default=1, metavar="FACTOR", help="multiplies the rows")
    parser.add_argument("--runs", type=int, default=3, metavar="N")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), metavar="N", help="default: a new one")
    parser.add_argument("--device", metavar="cpu|cuda", help="for both; default: auto for fusecli, the CPU for torch")
    parser.add_argument("--backend", metavar="NAME", help="for aggregate and fuse")
    options = parser.parse_args()
    if options.runs < 1 or options.scale <= 0:
        parser.error("--runs and --scale must be above 0")
    for glob in options.names:
        if not any(fnmatchcase(case.name, glob) for case in (*CASES, *TASKS)):
            parser.error(f"no case matches {glob}. They are: {' '.join(case.name for case in (*CASES, *TASKS))}")
    cases, tasks = (
        [one for one in some if any(fnmatchcase(one.name, glob) for glob in options.names)] for some in (CASES, TASKS)
    )
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would override BLAS's own choice of kernels
        os.environ.pop(name, None)

    print(f"Seed {options.seed}, scale {options.scale:g}, best of {options.runs}.\n", flush=True)
    rows = []
    for size in ("small", "large") if options.size == "both" else (options.size,):
        for row in chain(measure(cases, size, options), measure_tasks(tasks, size, options)):
            print(f"{row.name} {size}: {row.fault or f'{row.speedup:.2f}x'}", file=sys.stderr)
            rows.append(row)
    print(table(rows))
    return int(any(row.fault for row in rows))


if __name__ == "__main__":
    sys.exit(main())
