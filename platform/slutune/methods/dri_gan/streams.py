"""The texts that DRI-GAN trains on. Importing this module does not import torch.

A stream is one real input of the discriminator: the ASR text or the reference, in that order.
"""

from collections.abc import Sequence

from slutune.data.table import (
    get_distinct_texts,
    get_metadata,
    get_out_of_scope_mask,
    get_references,
    select_splits,
)
from slutune.methods.base import Task
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.noise.injection import fit_error_model, get_row_hypotheses, inject_noise

type Stream = list[list[str]]
"""For each train row, the texts among which a step samples. An out-of-scope row has none."""


def build_streams(params: DriGanParams, task: Task) -> list[Stream]:
    """Return the streams that `params.inputs` selects, except one that has no text at all."""
    train_rows = select_splits(task.table, "train")
    streams: dict[str, Stream] = {
        "asr": get_row_hypotheses(train_rows),
        "text": [[] if text is None else [text] for text in train_rows["text"].to_pylist()],
    }
    if params.noise_copies and not get_metadata(train_rows).has_translations:
        error_model, references = fit_error_model(train_rows), get_references(train_rows)
        # A copy depends on neither the count nor the run's seed, so runs share its embedding.
        for copy_index in range(params.noise_copies):
            seed = f"{task.stage_seed} {copy_index}"
            copies = inject_noise(error_model, references.to_pylist(), seed)
            for row_texts, copy in zip(streams["asr"], copies, strict=True):
                row_texts.append(copy)
    for row in get_out_of_scope_mask(train_rows).nonzero()[0]:
        streams["asr"][row], streams["text"][row] = [], []
    if params.inputs != "both":
        return [streams[params.inputs]]
    return [stream for stream in streams.values() if any(stream)]


def list_embedded_texts(task: Task, streams: Sequence[Stream]) -> list[str]:
    """Return the sorted distinct texts of the task's table and of `streams`."""
    stream_texts = (text for stream in streams for row_texts in stream for text in row_texts)
    return sorted({*get_distinct_texts(task.table), *stream_texts})
