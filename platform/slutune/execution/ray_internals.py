"""All uses of private Ray interfaces. They have no public equivalent, so Ray is pinned."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

HEAD_NODE_RESOURCE = "node:__internal_head__"


def start_local_head(directory: Path, cpu_count: int) -> str:
    """Start a one-node cluster that keeps its files in `directory`, and return its address.

    Unlike `ray.init`, it starts no dashboard, autoscaler or log monitor process. The dashboard
    process queries cloud metadata addresses even with the UI and usage statistics disabled. A test
    monitors the sockets for this.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class HeadNode(Node):
        def start_api_server(self, *_: Any, **__: Any) -> None:
            pass

    params = RayParams(
        num_cpus=cpu_count,
        temp_dir=str(directory),
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]  # Ray annotates this flag as a str.
    )
    return HeadNode(params, head=True, shutdown_at_exit=False, spawn_reaper=False).gcs_address


def has_autoscaler() -> bool:
    """Detect autoscaler v2, whose nodes have instance ids. A driver cannot detect v1."""
    node_states = _get_cluster_status().cluster_resource_state.node_states
    return any(node.instance_id for node in node_states)


def is_any_request_infeasible(placement_group_ids: Iterable[str]) -> bool:
    """Return whether the autoscaler has reported that it can never place one of these groups."""
    infeasible = _get_cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(
        group_id in request.details for group_id in placement_group_ids for request in infeasible
    )


def _get_cluster_status() -> Any:
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    reply_type = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
    return reply_type.FromString(internal_kv_get_gcs_client().get_cluster_status())
