"""The arguments and options that several commands share."""

from typing import Annotated

import typer

DEFAULT_OUTPUT_DIRECTORY = "results"

SpecArgument = Annotated[
    str,
    typer.Argument(
        metavar="SPEC", help="A YAML file, a shipped spec such as quickstart, or env:NAME."
    ),
]
OutputDirectoryOption = Annotated[
    str,
    typer.Option(
        "--out", metavar="DIR", help="The directory, or s3:// URI, for the results of all sweeps."
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the spec; VALUE is YAML."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
