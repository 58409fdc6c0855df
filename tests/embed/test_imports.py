"""Models from outside the catalogue: checkpoints, and GGUF files that veizik did not make."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.gguf_files import rewrite
from tests.support.minilm import EMBEDDER, RERANKER, checkpoint
from tests.support.serving import error_of, serving
from tests.support.starting import guard
from tests.support.synthetic import llama_cpp_source
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.model.kinds import DOCUMENT_OFFSET
from veizik_base.errors import InputError

TEXTS = ["A naïve cat sleeps.", "한국어 문장"]


def embed(user, model, *arguments):
    return np.array(list(map(json.loads, user("embed", model, *arguments).out.splitlines())))


def weights(user, key):
    return guard(user.home, key, kind=None).weights.model.path


@pytest.fixture
def folder(tmp_path):
    """The embedding model's checkpoint, whose small files the test may change."""

    def copy(source, target):
        large = source.endswith(".safetensors")
        Path(target).symlink_to(source) if large else shutil.copy(source, target)

    return shutil.copytree(checkpoint(EMBEDDER), tmp_path / "my modèle", copy_function=copy)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_checkpoint_is_imported_with_its_pooling_and_checked(user, owner, folder):
    pooling = folder / "1_Pooling/config.json"
    pooling.write_text('{"pooling_mode": "cls"}', encoding="utf-8-sig")
    assert "veizik embed mine" in user("import", "mine", folder).err
    cosines = (embed(user, "mine", *TEXTS) * embed(owner, EMBEDDER, *TEXTS)).sum(axis=1)
    assert all(0.2 < cosine < 0.99 for cosine in cosines)
    assert user("fit", "mine", "--json").json()["fits"]
    pooling.write_text('{"pooling_mode": "max"}', encoding="utf-8-sig")
    assert "1_Pooling" in user("verify", code=4).err


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("modules.json", lambda old: [*old, {"type": "models.Dense"}], "Dense"),
        ("modules.json", lambda old: [old[1] | {"path": "../x"}], "Pooling"),
        ("1_Pooling/config.json", lambda old: old | {"pooling_mode_max_tokens": True}, "max"),
        ("config.json", lambda old: old | {"hidden_act": "relu"}, "relu"),
        (
            "config.json",
            lambda old: old | {"architectures": ["BertForSequenceClassification"]},
            "several labels",
        ),
    ],
)
def test_checkpoint_that_would_run_wrongly_is_refused(folder, name, change, words):
    edit(folder / name, change)
    with pytest.raises(InputError, match=words):
        open_checkpoint(folder)


def test_file_from_llama_cpps_converter_gives_the_same_vectors(user, owner, tmp_path):
    source = Path(llama_cpp_source())
    output = tmp_path / "theirs.gguf"
    command = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint(EMBEDDER)]
    subprocess.run([*command, "--outfile", output], check=True, capture_output=True)
    user("import", "theirs", output)
    assert embed(user, "theirs", *TEXTS) == pytest.approx(embed(owner, EMBEDDER, *TEXTS), abs=2e-3)


def test_decoder_with_pooling_embeds_up_to_its_context(user, tmp_path):
    source = weights(user, "smollm2_135m")
    (path,) = rewrite(source, tmp_path / "last.gguf", values={"llama.pooling_type": 3})
    user("import", "last", path)
    assert "veizik embed last" in user("run", "last", "Hello", code=2).err
    with serving(user, "last", "--context", 32) as served:

        def post(text, **fields):
            return served.http.post("/v1/embeddings", json={"input": text, **fields})

        reply = post(["cat " * 99, *TEXTS, "cat " * 99], truncate=True).json()
        found = np.array([item["embedding"] for item in reply["data"]])
        assert found[0] @ found[3] > 0.999 > found[0] @ found[1]
        assert post("cat " * 99, truncate=True).json()["usage"]["prompt_tokens"] == 31
        error_of(post("cat " * 99), 400, "context_length_exceeded")
        assert post("").json()["data"][0]["embedding"] == post(" ").json()["data"][0]["embedding"]
    lines = user("embed", "last", stdin="cat\n\n \ndog\n").out.splitlines()
    assert np.linalg.norm(list(map(json.loads, lines)), axis=1) == pytest.approx([1] * 4, abs=1e-3)


def test_reranker_with_one_token_type_uses_the_engines_route(user, owner, tmp_path):
    values = {DOCUMENT_OFFSET: 0, "bert.pooling_type": 0, "bert.embedding_length_out": 0}
    user("import", "plain", *rewrite(weights(owner, RERANKER), tmp_path / "a.gguf", values=values))
    with serving(user, "plain", "--context", 64) as served:
        body = {"query": "Where is Paris?", "documents": ["cat " * 999, "Paris is in France."]}
        error_of(served.http.post("/v1/rerank", json=body), 400, "context_length_exceeded")
        reply = served.http.post("/v1/rerank", json=body | {"truncate": True}).json()
        assert [result["index"] for result in reply["results"]] == [1, 0]
        assert reply["usage"]["total_tokens"] == 64 + 12
