"""The `slutune data` commands, and the DATA argument that `slutune evaluate` shares."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from slutune.cli.options import JsonOption

if TYPE_CHECKING:
    from slutune.data.config import DataConfig
    from slutune.spec.schema import Spec

app = typer.Typer(help="Inspect a data set, or add ASR hypotheses to it.", no_args_is_help=True)

_DEFAULT_VOICES = ["en_US-ljspeech-medium", "en_US-john-medium"]

DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A file, directory, glob or URI; a data set's name; or a spec's .yaml file.",
    ),
]
DataOverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a data key, such as columns.text=query."),
]


class ResolvedData(NamedTuple):
    config: DataConfig
    spec: Spec | None
    """None unless the DATA argument is a spec."""


def resolve_data_argument(argument: str, overrides: Sequence[str] | None = None) -> ResolvedData:
    """Parse a DATA argument and its `--set` options, whose keys may omit the `data.` prefix."""
    from slutune.core.config import get_config_keys, parse_config
    from slutune.data.config import DataConfig
    from slutune.data.readers.exports.registry import is_yaml_export
    from slutune.spec.document import apply_overrides, read_spec_document
    from slutune.spec.schema import Spec

    is_yaml_file = argument.lower().endswith((".yaml", ".yml")) and "*" not in argument
    is_spec = is_yaml_file and not is_yaml_export(argument)
    top_level_keys = set(get_config_keys(Spec)) if is_spec else {"data"}
    qualified_overrides = []
    for override in overrides or ():
        first_key = override.split("=")[0].split(".")[0].strip()
        qualified_overrides.append(override if first_key in top_level_keys else f"data.{override}")
    if is_spec:
        spec = parse_config(Spec, read_spec_document(argument, qualified_overrides))
        return ResolvedData(spec.data, spec)
    document = apply_overrides({"data": {"path": argument}}, Path.cwd(), qualified_overrides)
    return ResolvedData(parse_config(DataConfig, document["data"], "data"), None)


@app.command("check")
def check_data(
    data: DataArgument, overrides: DataOverridesOption = None, as_json: JsonOption = False
) -> None:
    """Print a data set's columns, statistics and warnings."""
    from slutune.cli.output.data_summary import format_statistics
    from slutune.data.dataset import prepare_dataset, read_dataset
    from slutune.data.statistics import compute_statistics
    from slutune.inference.manifest import Encoder

    config, spec = resolve_data_argument(data, overrides)
    if config.languages:
        prepare_dataset(config)  # Raises UserError if a sweep could not pair the languages.
    token_limits = [encoder.max_tokens for encoder in (spec.encoders if spec else ())]
    max_tokens = min(token_limits, default=Encoder.model_fields["max_tokens"].default)
    statistics = compute_statistics(read_dataset(config), max_tokens)
    print(json.dumps(statistics) if as_json else format_statistics(statistics))


@app.command("speak")
def synthesize_asr_column(
    data: DataArgument,
    output_path: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="The JSON Lines file to write.")
    ],
    voices: Annotated[
        list[str] | None, typer.Option("--voice", help="A Piper voice's name or file; repeatable.")
    ] = None,
    recognizer: Annotated[
        str, typer.Option("--recogniser", help="A Hugging Face ASR model.")
    ] = "facebook/wav2vec2-base-960h",
    snr: Annotated[
        tuple[float, float], typer.Option("--snr", help="The signal-to-noise ratio's range, in dB.")
    ] = (8, 30),
    seed: Annotated[int, typer.Option("--seed", min=0, help="The random seed.")] = 0,
    overrides: DataOverridesOption = None,
) -> None:
    """Add an ASR column: synthesize speech, add noise and transcribe it."""
    from slutune.data.asr_augmentation import add_asr_hypotheses

    config = resolve_data_argument(data, overrides).config
    with _show_progress_bar("Synthesizing") as update_progress:
        message = add_asr_hypotheses(
            config,
            output_path,
            voices=voices or _DEFAULT_VOICES,
            recognizer=recognizer,
            snr=snr,
            seed=seed,
            on_progress=update_progress,
        )
    print(message)


@contextmanager
def _show_progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield an `on_progress` callback. Its first call displays a bar in an interactive terminal."""
    from rich.progress import Progress

    from slutune.cli.output.rows import console

    progress = Progress(console=console)
    task_id = progress.add_task(title)
    with ExitStack() as stack:

        def update_progress(completed_count: int, total_count: int) -> None:
            progress.update(task_id, completed=completed_count, total=total_count)
            if console.is_interactive and not progress.live.is_started:
                stack.enter_context(progress)

        yield update_progress
