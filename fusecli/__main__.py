"""The process around the command line: its settings at the start, and its exit."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

from fusecli.base.signals import handle_signals, stop

_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def main() -> NoReturn:
    handle_signals(stop)
    # Workers are the threads, each with a BLAS of one thread. BLAS reads these once, when NumPy is imported.
    os.environ.update(dict.fromkeys(_BLAS_THREADS, "1"))
    # torch's idle threads would spin for long, which makes `fit` many times slower beside any other busy process.
    # A few microseconds of it still spare most of their waking up.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "500")
    # Imports make many objects and no garbage; so it is looked for less often than usual.
    gc.set_threshold(200_000)
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller; a result must not be opened under its number
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115

    from fusecli.cli.app import run

    status: str | int | None = 0
    try:
        run(sys.argv[1:])
    except SystemExit as request:
        status = request.code
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Every file is closed by now. Tearing the interpreter down would only take time.
    os._exit(int(status or 0))


if __name__ == "__main__":
    main()
