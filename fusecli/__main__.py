"""The process around the command line: its settings at the start, its signals, and its exit."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _stop(number: int, _frame: object) -> NoReturn:
    """Unwind, so that partial files are removed and workers ended. A second signal mustn't cut that short."""
    for other in _STOP_SIGNALS:
        signal.signal(other, lambda *_: None)
    raise SystemExit(128 + number)


def main() -> NoReturn:
    # Workers are the threads, each with a BLAS of one thread. BLAS reads these once, when NumPy is imported.
    os.environ.update(dict.fromkeys(_BLAS_THREADS, "1"))
    # Imports make many objects and no garbage; looking for it at the usual rate takes a tenth of a small job.
    gc.set_threshold(200_000)
    status: str | int | None = 0
    try:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, _stop)
        from fusecli.cli.app import run

        run(sys.argv[1:])
    except SystemExit as request:
        status = request.code
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    # Every file is closed by now. Tearing the interpreter down takes 20 ms, and with CUDA most of a second.
    os._exit(int(status or 0))


if __name__ == "__main__":
    main()
