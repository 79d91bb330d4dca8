"""The nominal throughputs from which training times are estimated before any is measured."""

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data.table import get_hypotheses

CPU_FLOPS_PER_SECOND = 6e10
"""The sustained throughput of one core, measured while fine-tuning MiniLM in fp32."""
GPU_FLOPS_PER_SECOND = 3e13
"""An estimate for a mid-range GPU."""

_BYTES_PER_TOKEN = 4
_SPECIAL_TOKEN_COUNT = 2


def estimate_token_count(table: pa.Table) -> float:
    """Estimate the mean number of subword tokens in a row's text, without a tokenizer."""
    byte_count: float = pc.mean(pc.binary_length(get_hypotheses(table))).as_py() or 0
    return byte_count / _BYTES_PER_TOKEN + _SPECIAL_TOKEN_COUNT
