"""Runs a job in a new driver process, and passes its events to callbacks in the calling thread."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from slutune.core.errors import SweepError, SweepInterruptedError
from slutune.orchestration.jobs import DriverContext, JobResult

if TYPE_CHECKING:
    from slutune.events import SweepCallback

_POLL_INTERVAL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 10
_MAX_STOP_REQUESTS = 2


def run_in_driver[T](
    job: Callable[[DriverContext], T],
    callbacks: Sequence[SweepCallback] = (),
    stop_event: threading.Event | None = None,
) -> T:
    """Return the result of the picklable `job`, or raise its error.

    `stop_event`, a `KeyboardInterrupt` or an exception in a callback requests a graceful stop. A
    second `KeyboardInterrupt` aborts the current epoch, and a third kills the driver.
    """
    connection, driver_connection = Pipe()
    # A thread receives the messages, so that a KeyboardInterrupt cannot cause a partial read, and a
    # slow callback cannot block the driver.
    dispatcher = _EventDispatcher(connection, callbacks, stop_event)
    receiver_arguments = [connection, dispatcher.events, dispatcher.result]
    receiver = threading.Thread(target=_receive_messages, args=receiver_arguments, daemon=True)
    with connection, _start_driver(driver_connection) as driver:
        receiver.start()
        try:
            connection.send(job)
            result = dispatcher.wait_for_result()
            with suppress(subprocess.TimeoutExpired):
                driver.wait(_EXIT_TIMEOUT_SECONDS)
        except KeyboardInterrupt:
            raise SweepInterruptedError from None
        finally:
            driver.kill()
            receiver.join()
    if result is None:
        raise SweepError(
            f"The driver process exited with status {driver.returncode}. "
            "Run the sweep again to resume it."
        )
    if result.error:
        raise result.error
    return result.value


def _start_driver(connection: Connection) -> subprocess.Popen[bytes]:
    # The driver and its workers import what the caller can import, such as a custom method.
    entries = (entry for entry in sys.path if isinstance(entry, str))
    python_path = os.pathsep.join(map(os.path.abspath, entries))
    with connection:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "slutune.orchestration.driver", str(connection.fileno())],
            env=os.environ | {"PYTHONPATH": python_path},
            pass_fds=[connection.fileno()],
            start_new_session=True,  # A terminal's or a notebook's SIGINT reaches only the caller.
        )


def _receive_messages(
    connection: Connection, events: SimpleQueue[Any], result: Future[JobResult | None]
) -> None:
    """Queue each event, and then set `result`, to None if the driver exits without a result."""
    try:
        while not isinstance(message := connection.recv(), JobResult):
            events.put(message)
    except EOFError, ConnectionError:
        message = None
    except Exception as error:
        message = JobResult(error=error)
    result.set_result(message)
    events.put(None)  # Ends the dispatcher's wait.


@dataclass
class _EventDispatcher:
    """Passes events to `callbacks`, and sends stop requests to the driver."""

    connection: Connection
    callbacks: Sequence[SweepCallback]
    stop_event: threading.Event | None
    events: SimpleQueue[Any] = field(default_factory=SimpleQueue)
    result: Future[JobResult | None] = field(default_factory=Future)
    callback_error: BaseException | None = None
    interrupt_count: int = 0
    stop_request_count: int = 0

    def wait_for_result(self) -> JobResult | None:
        while True:
            # The whole polling loop is inside `try`. If another thread receives the signal, Python
            # raises KeyboardInterrupt at the loop's backward jump.
            try:
                while not (self.result.done() and self.events.empty()):
                    self._send_stop_request()
                    self._dispatch_event()
                break
            except KeyboardInterrupt:
                self.interrupt_count += 1
                if self.interrupt_count > _MAX_STOP_REQUESTS:
                    raise
        if self.callback_error:
            return JobResult(error=self.callback_error)
        result = self.result.result()
        if self.interrupt_count and result and not result.error:  # It finished before the stop.
            return JobResult(error=SweepInterruptedError())
        return result

    def _send_stop_request(self) -> None:
        should_stop = bool(self.callback_error or (self.stop_event and self.stop_event.is_set()))
        if self.stop_request_count < max(self.interrupt_count, should_stop):
            self.stop_request_count += 1
            if self.stop_request_count == 1:
                from slutune.events import StopRequested

                self.events.put(StopRequested())
            with suppress(ConnectionError):
                self.connection.send("stop")

    def _dispatch_event(self) -> None:
        try:
            event = self.events.get(timeout=_POLL_INTERVAL_SECONDS)
        except Empty:
            return
        if event is None or self.callback_error:
            return
        try:
            for callback in self.callbacks:
                callback(event)
        except (Exception, SystemExit) as error:  # rich exits if standard output is closed.
            self.callback_error = error
