"""The stage that embeds each distinct text once, across trials, sweeps and data sets.

An encoder's entry in the stage store consists of shards. Each shard holds the digests of its texts
and their vectors, in the same order.
"""

import hashlib
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from slutune.inference.manifest import Encoder, Precision
from slutune.methods.base import Task
from slutune.storage.checksums import CorruptFileError, read_verified_file
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore

if TYPE_CHECKING:
    from slutune.compute.device import Device
    from slutune.methods.dri_gan.frozen_encoder import FrozenEncoder

_CACHE_FORMAT = 1
_TEXTS_PER_SHARD = 2048
_DIGEST_BYTES = 16
_VECTORS_FILE = "vectors.safetensors"
_DIGESTS_FILE = "digests"


class EmbeddingCache:
    """The embeddings of one encoder. If `stages` is None, they are computed on every call."""

    def __init__(self, encoder: Encoder, precision: Precision, stages: StageStore | None) -> None:
        self.encoder = encoder
        self._stages = stages
        cache_key = [_CACHE_FORMAT, precision, encoder.model_dump()]
        self._entry = stages.get_entry("embeddings", cache_key) if stages else None
        self._frozen_encoder: FrozenEncoder | None = None

    def get_vectors(self, texts: Sequence[str], device: Device) -> NDArray[np.float32]:
        """Return vectors of shape [texts, layers, width], and store those that were missing."""
        if self._stages is None or self._entry is None:
            return self._embed_texts(texts, device)
        digests = [_hash_text(text) for text in texts]
        with self._stages.lock_entry(self._entry):
            vectors_by_digest = self._read_vectors(set(digests))
            if missing_digests := set(digests) - vectors_by_digest.keys():
                self._write_missing_vectors(texts, device)
                vectors_by_digest |= self._read_vectors(missing_digests)
        return np.stack([vectors_by_digest[digest] for digest in digests])

    def find_missing_texts(self, texts: Sequence[str]) -> list[str]:
        """Return the distinct `texts` that have no stored vector."""
        stored_digests = {digest for _, digests in self._iterate_shards() for digest in digests}
        return [text for text in dict.fromkeys(texts) if _hash_text(text) not in stored_digests]

    def store_vectors(self, texts: Sequence[str], device: Device) -> None:
        """Embed and store those of `texts` that have no stored vector."""
        assert self._stages and self._entry
        with self._stages.lock_entry(self._entry):
            self._write_missing_vectors(texts, device)

    def load_encoder(self, device: Device) -> FrozenEncoder:
        from slutune.methods.dri_gan.frozen_encoder import FrozenEncoder

        self._frozen_encoder = self._frozen_encoder or FrozenEncoder(self.encoder, device)
        return self._frozen_encoder

    def _read_vectors(self, digests: Collection[bytes]) -> dict[bytes, NDArray[np.float32]]:
        """Return the stored vectors of `digests`, and delete each corrupt shard that has one."""
        vectors_by_digest: dict[bytes, NDArray[np.float32]] = {}
        for shard, shard_digests in self._iterate_shards():
            if rows := [row for row, digest in enumerate(shard_digests) if digest in digests]:
                try:
                    tensors = read_verified_file(shard, _VECTORS_FILE, safetensors.numpy.load)
                except CorruptFileError:
                    shard.remove_tree()
                    continue
                row_digests = [shard_digests[row] for row in rows]
                vectors_by_digest.update(zip(row_digests, tensors["vectors"][rows], strict=True))
        return vectors_by_digest

    def _write_missing_vectors(self, texts: Sequence[str], device: Device) -> None:
        assert self._entry
        # Texts of similar length form fewer and larger batches within a shard.
        missing_texts = sorted(self.find_missing_texts(texts), key=len)
        for start in range(0, len(missing_texts), _TEXTS_PER_SHARD):
            shard_texts = missing_texts[start : start + _TEXTS_PER_SHARD]
            vectors = self._embed_texts(shard_texts, device)
            (self._entry / uuid.uuid4().hex).commit_files(
                {
                    _VECTORS_FILE: safetensors.numpy.save({"vectors": vectors}),
                    _DIGESTS_FILE: b"".join(map(_hash_text, shard_texts)),
                }
            )
        self._frozen_encoder = None  # frees its memory before the next encoder is loaded

    def _embed_texts(self, texts: Sequence[str], device: Device) -> NDArray[np.float32]:
        return self.load_encoder(device).embed_texts(texts).numpy()

    def _iterate_shards(self) -> Iterator[tuple[StoragePath, list[bytes]]]:
        """Yield the directory and the text digests of each shard whose digests are intact."""
        assert self._entry
        for name in self._entry.list_committed():
            shard = self._entry / name
            content = b""
            with suppress(CorruptFileError):
                content = read_verified_file(shard, _DIGESTS_FILE, bytes)
            starts = range(0, len(content), _DIGEST_BYTES)
            yield shard, [content[start : start + _DIGEST_BYTES] for start in starts]


def create_embedding_caches(task: Task) -> list[EmbeddingCache]:
    """Return one cache for each of the task's encoders."""
    return [EmbeddingCache(encoder, task.precision, task.stages) for encoder in task.encoders]


@dataclass(frozen=True)
class EmbeddingStage:
    """The `Stage` that stores one encoder's embeddings of `texts`."""

    cache: EmbeddingCache
    texts: Sequence[str]

    @property
    def title(self) -> str:
        return f"Embedding with {self.cache.encoder.model}"

    @property
    def size(self) -> int:
        return len(self.texts)

    def missing(self) -> int:
        return len(self.cache.find_missing_texts(self.texts))

    def run(self, device: Device) -> None:
        self.cache.store_vectors(self.texts, device)


def _hash_text(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest()
