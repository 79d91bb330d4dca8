"""Runs a callback periodically on a background thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_periodically(interval_seconds: float, callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` on a thread until the context exits, waiting before each call.

    Exiting the context blocks until a call in progress returns.
    """
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(interval_seconds):
            callback()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
