"""Importing from a store that the real Ollama has made."""

import hashlib

import httpx
import pytest

from tests.support import lora, ollama, tiny_qwen
from tests.support.gguf_files import rewrite
from tests.support.starting import guard
from veizik.engine.memory.placement import LoadOptions
from veizik.engine.server import Server

PIRATE = '''
SYSTEM """You are Jack, a pirate. Say "arr"."""
PARAMETER temperature 0
PARAMETER top_p 0.7
PARAMETER num_ctx 100000
PARAMETER num_predict 12
PARAMETER stop "<|im_end|>"
PARAMETER stop "User:"
PARAMETER repeat_last_n 32
MESSAGE user What is your name?
MESSAGE assistant Arr, I be Jack.
'''
TEMPLATES = {
    "exchanges": "{{ if .System }}<<{{ .System }}>> {% \\ é\n{{ end }}"
    "Q: {{ .Prompt }}\nA:{{ .Response }}.\n",
    "turns": """{{- $last := "" }}{{/* a comment */}}
{{- if or .System .Tools }}[{{ .System }}{{ range .Tools }}{{ json . }}{{ end }}]{{ end }}
{{- range $i, $it := .Messages }}
{{- if eq .Role "system" }}{{ continue }}{{ end }}
{{- $last = printf "%s/%s" $last $it.Role }}
{{ $i }} {{ with .Content }}{{ . }}{{ else }}-{{ end }}
{{- if and (eq (len (slice $.Messages $i)) 1) (ne .Role "assistant") }} {{ $last }}:{{ end -}}
{{ end }}""",
}
CONVERSATION = [
    {"role": role, "content": text}
    for role, text in (("system", "Be brief"), ("user", "A?"), ("assistant", "B"), ("user", "C?"))
]


@pytest.fixture
def real(tmp_path):
    with ollama.running(tmp_path) as running:
        yield running


@pytest.fixture
def smollm(user):
    return guard(user.home, "smollm2_135m").weights.model.path


def test_a_modelfile_comes_over_and_the_rest_is_named(user, real, smollm):
    real.create("pirate", f"FROM {smollm}\n{PIRATE}")
    real.create("odd", 'FROM pirate\nTEMPLATE "{{ html .Prompt }}"')
    warnings = user("import", "--from", "ollama", real.models).err
    assert "pirate:latest comes without PARAMETER repeat_last_n" in warnings
    assert "TEMPLATE (it has 'html .Prompt')" in warnings
    settings = user("show", "pirate", "--json").json()["settings"]
    settings.pop("template", None)
    assert settings == {
        "system": 'You are Jack, a pirate. Say "arr".',
        "temperature": 0,
        "top_p": 0.7,
        "context": 8192,
        "max_tokens": 12,
        "stop": ["<|im_end|>", "User:"],
        "messages": [
            {"role": "user", "content": "What is your name?"},
            {"role": "assistant", "content": "Arr, I be Jack."},
        ],
    }
    assert "pirate" in user("chat", "pirate", "What is your name?").out
    (user.folder / "config.toml").write_text("[models.pirate]\nmax_tokens = 3")
    assert user("show", "pirate", "--json").json()["settings"]["max_tokens"] == 3


def test_a_template_writes_the_prompt_that_ollama_writes(user, real, smollm, tmp_path):
    (bare,) = rewrite(smollm, tmp_path / "bare.gguf", without=["tokenizer.chat_template"])
    real.create("bare", f"FROM {bare}")
    for name, template in TEMPLATES.items():
        real.create(name, f'FROM bare\nTEMPLATE """{template}"""')
    warnings = user("import", "--from", "ollama", real.models).err
    assert warnings.count("has no chat template") == 1
    for name in TEMPLATES:
        body = {"model": name, "messages": CONVERSATION, "stream": False}
        body |= {"_debug_render_only": True}
        theirs = httpx.post(f"{real.url}/api/chat", json=body, timeout=120, trust_env=False).json()
        with Server(guard(user.home, name), LoadOptions(256)) as server:
            ours = server.call("/apply-template", {"messages": CONVERSATION})["prompt"]
        assert ours == theirs["_debug_info"]["rendered_template"]


def test_a_copy_outlives_ollama_rm_and_another_import_is_dropped(user, real, tmp_path):
    model, adapter = tiny_qwen.dense().gguf(), lora.gguf_file(tmp_path / "adapter.gguf")
    real.create("kept", f"FROM {model}")
    real.create("tuned", f"FROM kept\nADAPTER {adapter}")
    user("import", "--from", "ollama", real.models, "--copy")
    real.create("gone", "FROM kept")
    assert len(user("import", "--from", "ollama", real.models, "--json").json()) == 3
    real("rm", "kept", "tuned", "gone")
    assert "Dropped gone:latest" in user("import", "--from", "ollama", real.models).err
    user("show", "gone", code=2)
    assert user("rm", "kept", "--json").json()["freed_bytes"] == 0
    user("run", "tuned", "Hello", "--tokens", 2)
    weights = guard(user.home, "tuned").weights
    assert weights.adapter.sha256 == hashlib.sha256(adapter.read_bytes()).hexdigest()
    removed = user("rm", "tuned", "--json").json()
    assert (removed["freed_bytes"], removed["left"]) == (
        weights.model.size + weights.adapter.size,
        [],
    )
