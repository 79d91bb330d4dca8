"""The benchmarks' data sets, and encoders that have real shapes and random weights."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.data.dataset import read_dataset
from slutune.data.table import SCHEMA, get_distinct_texts, get_intents, select_splits
from slutune.inference.manifest import Encoder
from slutune.methods.base import Runtime, Tagger, Task
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore

_SPECIAL_TOKENS = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "bos", "eos", "mask")}


def add_data_option(parser: argparse.ArgumentParser, *dataset_names: str) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).resolve().parents[3] / "shared" / "data",
        help=f"a directory with {' and '.join(dataset_names)}; the fallback is the bundled sample",
    )


@dataclass(frozen=True)
class Dataset:
    title: str
    table: pa.Table


def read_short_utterances(data_directory: Path) -> Dataset:
    if (path := data_directory / "slurp-tts").is_dir():
        return Dataset("SLURP's sentences (slurp-tts)", read_dataset(str(path)))
    return Dataset("the bundled sample", read_dataset("sample"))


def read_long_utterances(data_directory: Path) -> Dataset:
    if (path := data_directory / "atis-slots").is_dir():
        return Dataset("ATIS (atis-slots)", read_dataset(str(path)))
    rows = sample_split(read_dataset("sample"), "train").to_pylist()
    for row, next_row in zip(rows[::2], rows[1::2], strict=False):
        row["slots"] += next_row["slots"]
        row |= {column: f"{row[column]} and {next_row[column]}" for column in ("text", "asr")}
    title = "the bundled sample, with every other sentence joined to the next"
    return Dataset(title, pa.Table.from_pylist(rows, SCHEMA))


def sample_split(table: pa.Table, split: str, row_count: int | None = None) -> pa.Table:
    """Return `row_count` rows of `split`, or all if it is None, in a seeded random order."""
    split_table = select_splits(table, split)
    return split_table.take(np.random.default_rng(0).permutation(len(split_table))[:row_count])


def create_task(table: pa.Table, encoders: Sequence[Encoder], stage_directory: Path) -> Task:
    return Task(
        table=table,
        intents=get_intents(select_splits(table, "train")),
        encoders=encoders,
        tagger=Tagger(function_words="english"),
        seed=0,
        stage_seed=0,
        precision="auto",
        pass_tokens=None,
        stages=StageStore(StoragePath.from_path(stage_directory)),
    )


class _NullMonitor:
    def working(self, activity: str) -> bool:
        return False

    def note(self, text: str) -> None:
        return


def create_runtime(device: Device) -> Runtime:
    return Runtime(device, ProcessGroup(), _NullMonitor(), checkpoint_seconds=float("inf"))


def save_random_encoder(table: pa.Table, directory: Path, bert_config: dict[str, int]) -> str:
    """Save a BERT with its MLM head and a word-level tokenizer, and return their path."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    config = transformers.BertConfig.from_dict(dict(bert_config))
    words = sorted({word for text in get_distinct_texts(table) for word in text.split()})
    tokens = [*_SPECIAL_TOKENS.values(), *words][: config.vocab_size]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>",
        special_tokens=[(token, vocabulary[token]) for token in ("<bos>", "<eos>")],
    )
    backend = transformers.TokenizersBackend(tokenizer_object=tokenizer, **_SPECIAL_TOKENS)
    backend.save_pretrained(directory)
    torch.manual_seed(0)
    transformers.BertForMaskedLM(config).save_pretrained(directory)
    return str(directory)


def count_linear_weights(module: torch.nn.Module) -> int:
    """Count the weights of `module`'s linear layers. Each costs one multiply-add per token."""
    layers = (layer for layer in module.modules() if isinstance(layer, torch.nn.Linear))
    return sum(layer.weight.numel() for layer in layers)
