"""The driver process: `python -m slutune.orchestration.driver FILE_DESCRIPTOR`.

Ray and MLflow read environment variables at import, and Ray installs signal handlers. The driver
confines that global state to a child process, which `driver_client.run_in_driver` starts.

The descriptor is one end of a socket pair. The driver receives one job, sends its events and then
one `JobResult`. The next message requests a graceful stop, and another one aborts the job. The
driver kills itself when its parent exits.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType

from slutune.core.errors import SlutuneError, SweepError, SweepInterruptedError
from slutune.core.process import configure_process, disable_info_logs
from slutune.orchestration.jobs import DriverContext, JobResult

_PARENT_CHECK_INTERVAL_SECONDS = 1
_SIGNAL_RETRY_SECONDS = 0.02


def run_driver(connection: Connection) -> None:
    configure_process()
    disable_info_logs()
    send_lock, abort_event = threading.Lock(), threading.Event()

    def send_message(message: object) -> None:
        with send_lock, suppress(ConnectionError):  # `_watch_parent` handles a lost parent.
            connection.send(message)

    context = DriverContext(send_message)

    def handle_stop_signal(signal_number: int, frame: FrameType | None) -> None:
        if not context.is_session_open and _is_importing(frame):
            # An extension module can turn a KeyboardInterrupt during its import into a crash.
            arguments = [threading.get_ident(), signal_number]
            threading.Timer(_SIGNAL_RETRY_SECONDS, signal.pthread_kill, arguments).start()
            return
        # A repeated signal does not abort: a job scheduler may signal the parent and the driver.
        is_first_request = not context.stop_event.is_set()
        if is_first_request:
            context.stop_event.set()
        if abort_event.is_set() or (is_first_request and not context.is_session_open):
            raise KeyboardInterrupt

    job = connection.recv()
    try:
        _set_stop_handler(handle_stop_signal)
        threading.Thread(target=_watch_parent, args=[connection, abort_event], daemon=True).start()
        result = JobResult(value=job(context))
    except KeyboardInterrupt:
        result = JobResult(error=SweepInterruptedError())
    except SlutuneError as error:
        result = JobResult(error=error)
    except Exception:
        result = JobResult(error=SweepError(f"The driver failed:\n{traceback.format_exc()}"))
    _set_stop_handler(lambda *_: None)
    send_message(result)


def _is_importing(frame: FrameType | None) -> bool:
    file_names = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return any(name.startswith("<frozen importlib") for name in file_names)


def _set_stop_handler(handler: Callable[..., None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handler)


def _watch_parent(connection: Connection, abort_event: threading.Event) -> None:
    parent_pid, main_thread_id = os.getppid(), threading.main_thread().ident
    assert main_thread_id is not None
    request_count = 0
    with suppress(EOFError, ConnectionError):
        while os.getppid() == parent_pid:  # A fork of the parent can keep the connection open.
            if connection.poll(_PARENT_CHECK_INTERVAL_SECONDS):
                connection.recv()
                request_count += 1
                if request_count > 1:
                    abort_event.set()
                signal.pthread_kill(main_thread_id, signal.SIGINT)
    os.kill(os.getpid(), signal.SIGKILL)  # Every stored file tolerates a kill at any time.


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    run_driver(Connection(int(sys.argv[1])))
