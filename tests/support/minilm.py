"""The two real MiniLM models, which are small enough to download and run in tests."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue

EMBEDDER, RERANKER = "minilm_l6", "minilm_rerank"


@cache
def checkpoint(key):
    *_, variant = find_model(read_catalogue(BUNDLED_CATALOGUE).models, key).variants
    (repo, revision), names = variant.snapshot, [file.name for file in variant.files]
    return Path(snapshot_download(repo, revision=revision, allow_patterns=names))
