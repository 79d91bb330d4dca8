"""The `slutune k8s` command, which prints the RayJob manifest of a spec."""

import sys
from typing import Annotated

import typer

from slutune.cli.options import OverridesOption, SpecArgument
from slutune.k8s.constants import MAX_WORKER_PODS

app = typer.Typer()


@app.command("k8s")
def print_rayjob(
    spec: SpecArgument,
    overrides: OverridesOption = None,
    image: Annotated[
        str | None, typer.Option("--image", help="The image built from k8s/Dockerfile.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", help="The namespace of k8s/services.")
    ] = None,
    volume: Annotated[
        str | None, typer.Option("--volume", help="The PersistentVolumeClaim to mount at /shared.")
    ] = None,
    output_directory: Annotated[
        str | None,
        typer.Option("--out", help="The output directory: in /shared, or s3://BUCKET/PATH."),
    ] = None,
    max_workers: Annotated[
        int | None,
        typer.Option(
            "--max-workers", min=1, max=MAX_WORKER_PODS, help="The maximum number of worker pods."
        ),
    ] = None,
    memory: Annotated[
        str | None, typer.Option("--memory", help="The memory per worker pod, such as 16Gi.")
    ] = None,
    has_fixed_workers: Annotated[
        bool,
        typer.Option("--fixed-workers", help="Start all --max-workers pods, with no autoscaler."),
    ] = False,
) -> None:
    """Print a sweep's RayJob, for `kubectl apply -f -`. The defaults are those of k8s/job."""
    from slutune.core.formatting import escape_control_characters
    from slutune.k8s.options import RayJobOptions
    from slutune.k8s.rayjob import build_rayjob
    from slutune.k8s.serialization import serialize_manifest
    from slutune.k8s.specs import load_remote_spec

    options = RayJobOptions(
        image=image,
        namespace=namespace,
        volume=volume,
        output_directory=output_directory,
        max_workers=max_workers,
        memory=memory,
        has_fixed_workers=has_fixed_workers,
    )
    remote_spec = load_remote_spec(spec, overrides or ())
    job = build_rayjob(remote_spec, options)
    for warning in remote_spec.iterate_warnings():
        print(f"Warning: {escape_control_characters(warning)}", file=sys.stderr)
    if remote_spec.spec.resources.gpus is None:
        print(
            "Each worker requests a GPU. For CPU workers, add --set resources.gpus=0.",
            file=sys.stderr,
        )
    print(serialize_manifest(job), end="")
