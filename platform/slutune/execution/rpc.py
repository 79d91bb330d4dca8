"""Remote calls from workers to an object in the driver, which Ray cannot address directly.

Requests and responses pass through the actor as bytes, so the actor imports none of their types.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SHUTDOWN_TIMEOUT_SECONDS = 10


class RpcActor:
    """Queues requests for the driver, which polls for them. A request of None ends the service."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[tuple[bytes | None, asyncio.Future[bytes]]] = asyncio.Queue()
        self._pending_response: asyncio.Future[bytes] | None = None

    async def submit_request(self, request: bytes | None) -> bytes:
        response = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((request, response))
        return await response

    async def poll_request(self, previous_response: bytes) -> bytes | None:
        if self._pending_response is not None:
            self._pending_response.set_result(previous_response)
        request, self._pending_response = await self._requests.get()
        return request


@dataclass(frozen=True)
class RpcClient[T]:
    """A handle to the served object, which any process of the cluster can use."""

    actor: Any

    def call_remote[R](self, request: Callable[[T], R]) -> R:
        """Apply `request` to the served object in the driver, and return its result."""
        response = ray.get(self.actor.submit_request.remote(cloudpickle.dumps(request)))
        return cloudpickle.loads(response)


@contextmanager
def serve_requests[T](
    target: T, lock: AbstractContextManager[Any], on_error: Callable[[Exception], None]
) -> Iterator[RpcClient[T]]:
    """Serve `target` on a thread, under `lock`. A request that raises ends the service."""
    node_id = ray.get_runtime_context().get_node_id()
    driver_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor: Any = ray.remote(RpcActor).options(num_cpus=0, scheduling_strategy=driver_node).remote()

    def handle_requests() -> None:
        response = b""
        try:
            while request := ray.get(actor.poll_request.remote(response)):
                with lock:
                    response = cloudpickle.dumps(cloudpickle.loads(request)(target))
        except Exception as error:
            on_error(error)
        finally:
            ray.kill(actor)  # This also unblocks every worker that waits for a response.

    thread = threading.Thread(target=handle_requests, daemon=True)
    thread.start()
    try:
        yield RpcClient(actor)
    finally:
        actor.submit_request.remote(None)
        thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
