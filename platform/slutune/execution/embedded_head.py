"""The embedded Ray head: `python -m slutune.execution.embedded_head DIRECTORY`.

It prints its address, and runs until its standard input closes. That happens however the driver
exits, including `kill -9`. It then kills all of Ray's processes.
"""

import contextlib
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import psutil

from slutune.execution.cpu_count import count_available_cpus
from slutune.execution.ray_internals import start_local_head


def run_head(directory: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: _kill_cluster(directory))
    threading.Thread(target=_kill_cluster_at_eof, args=[directory], daemon=True).start()
    try:
        print(start_local_head(directory, count_available_cpus()), flush=True)
    except BaseException:
        logging.exception("Ray did not start")
        _kill_cluster(directory)
    threading.Event().wait()


def _kill_cluster_at_eof(directory: Path) -> None:
    sys.stdin.read()
    _kill_cluster(directory)


def _kill_cluster(directory: Path) -> None:
    # Suspend the processes first, so that none forks between being listed and being killed.
    suspended: set[psutil.Process] = set()
    while running := set(psutil.Process().children(recursive=True)) - suspended:
        _send_signal(running, signal.SIGSTOP)
        suspended |= running
    _send_signal(suspended, signal.SIGKILL)
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # This process, and any child that it was starting.


def _send_signal(processes: set[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


if __name__ == "__main__":
    run_head(Path(sys.argv[1]))
