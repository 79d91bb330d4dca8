"""Requests to the Hub: a timeout, no telemetry, and errors that name the model."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from http import HTTPStatus

from slutune.core.errors import UserError

TIMEOUT_SECONDS = 20.0
"""The time in which the Hub must list a model's files. It does not limit their download."""

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_settings_lock = threading.RLock()


class HubUnavailableError(UserError):
    """A model is not cached, and the Hub gave no answer about it."""


def request_file_names(
    model: str, revision: str | None, timeout_seconds: float | None = None
) -> list[str]:
    """Return the names of the top-level files of `model` on the Hub.

    Call it before any download, which retries for minutes, or waits forever, if the Hub does not
    respond. The request runs in a thread because the HTTP client's timeout excludes name
    resolution, and restarts for each of the host's addresses.
    """
    from huggingface_hub import HfApi

    timeout_seconds = timeout_seconds or TIMEOUT_SECONDS
    response: Future[list[str]] = Future()

    def send_request() -> None:
        try:
            info = HfApi().model_info(model, revision=revision, timeout=2 * timeout_seconds)
            response.set_result([file.rfilename for file in info.siblings or ()])
        except Exception as error:
            response.set_exception(error)

    with enter_hub_request(model):
        threading.Thread(target=send_request, daemon=True).start()
        if not wait([response], timeout_seconds).done:
            raise TimeoutError(f"no response in {timeout_seconds:g} s")
        return [name for name in response.result() if "/" not in name]


@contextmanager
def enter_hub_request(model: str) -> Iterator[None]:
    """Disable telemetry, and translate any exception to a `UserError` that names `model`."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        with disable_telemetry():
            yield
    except Exception as error:  # The HTTP and Xet clients' errors have no common base class.
        reason = format_reason(error)
        if isinstance(error, HFValidationError) or (
            isinstance(error, HfHubHTTPError)
            and error.response.is_client_error
            and error.response.status_code not in _TRANSIENT_STATUSES
        ):
            raise UserError(
                f"Can't get the model '{model}': it is not a directory, and Hugging Face rejects "
                f"it ({reason}). Check the name and the revision; a gated model needs HF_TOKEN."
            ) from error
        raise HubUnavailableError(
            f"Can't get the model '{model}': it is not a directory or in the cache, and the "
            f"download from Hugging Face failed ({reason}). Check the network, or run "
            "`slutune fetch` on a machine that is online and copy its Hugging Face cache."
        ) from error


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Disable telemetry within the context, since `slutune.load` may not set a variable.

    The context holds a reentrant lock, so that threads restore process-wide settings in order.
    """
    from huggingface_hub import constants

    with _settings_lock:
        was_disabled, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = was_disabled


def format_reason(error: Exception) -> str:
    """Return the first line of the message of `error`, truncated."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
