"""Report figures of a trained model: gate weights (Table 4) and view embeddings (Fig. 3)."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from slutune.compute.device import Device
from slutune.data.table import replace_column
from slutune.methods.base import Saved, Task
from slutune.methods.figures import Dot, Figure
from slutune.methods.moe_slu.inputs import pack_sequences
from slutune.methods.moe_slu.network import MoeSluNetwork
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.views import Corpus

_MAX_SAMPLE_ROWS = 512
_MAX_PLOTTED_ROWS = 6
_BATCH_ROWS = 32
_VIEW_LABELS = {"asr": "ASR text", "text": "reference"}


def build_figures(saved: Saved[MoeSluParams], task: Task, device: Device) -> list[Figure]:
    """Return the figures for a sample of `task.table`, seeded by `task.seed`."""
    params = saved.params
    if params.fine_tuning != "mixture":
        return []
    sample_rows = np.random.default_rng(task.seed).permutation(len(task.table))[:_MAX_SAMPLE_ROWS]
    row_count = len(sample_rows)
    sample = replace_column(task.table.take(sample_rows), "split", pa.repeat("train", row_count))
    corpus = Corpus.from_task(params, replace(task, table=sample), device)
    texts_by_view = {
        _VIEW_LABELS.get(name, name): corpus.generate_view(name, range(row_count), "figures")
        for name in params.fine_tuning_views
    }
    network = MoeSluNetwork.from_saved(saved, device).eval()
    embeddings, gate_weights = _encode_views(network, list(texts_by_view.values()))

    caption = f"The mean weight of each view in the mixture, over {row_count:,} test rows."
    if not sample["asr"].drop_null():
        caption += " They have no ASR hypothesis, so the reference is used instead."
    elif params.substitute:
        caption += " The ASR errors injected into the edited views are estimated from these rows."
    mean_weights = dict(zip(texts_by_view, gate_weights.mean(1).tolist(), strict=True))
    gate_figure = Figure("Gate weights", caption, bars=mean_weights)

    # Plot rows with ASR errors in preference to rows without.
    plotted_rows = sorted(
        range(row_count), key=lambda row: corpus.references[row] == corpus.hypotheses[row]
    )[:_MAX_PLOTTED_ROWS]
    pca_figure = _build_pca_figure(embeddings, texts_by_view, plotted_rows)
    return [gate_figure, pca_figure][:row_count]  # The PCA figure compares at least two rows.


@torch.no_grad()
def _encode_views(network: MoeSluNetwork, views: list[list[str]]) -> tuple[Tensor, Tensor]:
    """Return unit embeddings as [views, rows, hidden size], and gate weights as [views, rows]."""
    unit_embeddings, gate_weights, tokenizer = [], [], network.tokenizer
    for start in range(0, len(views[0]), _BATCH_ROWS):
        texts = [text for view in views for text in view[start : start + _BATCH_ROWS]]
        batch = pack_sequences(tokenizer.encode_texts(texts), tokenizer)
        batch = batch.to(network.device.torch_device)
        with network.device.autocast():
            states, embeddings = network.encode_batch(batch, use_gate=True)
        unit_embeddings.append(F.normalize(embeddings, dim=-1).unflatten(0, (len(views), -1)))
        gate_weights.append(network.compute_log_gate(batch, states, embeddings).exp())
    return torch.cat(unit_embeddings, dim=1).cpu(), torch.cat(gate_weights, dim=1).cpu()


def _build_pca_figure(
    embeddings: Tensor, texts_by_view: dict[str, list[str]], rows: list[int]
) -> Figure:
    plotted_embeddings = embeddings[:, rows].flatten(0, 1)
    centered = plotted_embeddings - plotted_embeddings.mean(0)
    _, singular_values, components = torch.linalg.svd(centered, full_matrices=False)
    components = components[:2]
    # The sign of a component is arbitrary, so make its largest coordinate positive.
    components = components * components.gather(1, components.abs().argmax(1, keepdim=True)).sign()
    variances = singular_values.square()
    explained_variance = variances[:2].sum() / variances.sum().clamp(min=1e-12)
    # The plot is rescaled, so only these similarities reveal a representation collapse.
    same_row_similarity = torch.linalg.vecdot(embeddings[1:], embeddings[0]).mean()
    other_row_similarity = torch.linalg.vecdot(embeddings[1:], embeddings[0].roll(1, 0)).mean()
    labels = [
        (texts_by_view["reference"][row], view_label, texts[row])
        for view_label, texts in texts_by_view.items()
        for row in rows
    ]
    coordinates = (centered @ components.T).tolist()
    return Figure(
        "The views' vectors",
        f"{len(rows)} test rows on two principal components, which explain "
        f"{explained_variance:.0%} of their variance. The mean cosine similarity of an ASR "
        f"hypothesis is {same_row_similarity:.2f} to the other views of its row, and "
        f"{other_row_similarity:.2f} to those of another row.",
        dots=[Dot(x, y, *label) for (x, y), label in zip(coordinates, labels, strict=True)],
    )
