"""`veizik.load`, each time in a process of its own, since the bindings can't be unloaded."""

import json
import subprocess
import sys

import pytest

import veizik
from tests.support.damage import flip_a_bit
from veizik.guard.engine import check_engine
from veizik.run.saved_run import SavedRun
from veizik_base import errors

PARIS = "The capital of France is"


def python(user, code, cwd=None, **environment):
    """What the program leaves in `result`."""
    program = f"import json, sys, veizik\n{code}\nprint(json.dumps(result))"
    env = {k: v for k, v in user.env.items() if k != "PYTHONDONTWRITEBYTECODE"} | environment
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, cwd=cwd, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_run_and_llama_write_the_same_greedy_tokens(reader, tmp_path):
    run = ("run", "smollm2_135m", PARIS, "--tokens", 48)
    record = reader(*run, "--out", tmp_path / "a", "--json").json()
    count = record["generated_tokens"]
    # A checkpoint is where a run's token ids can be seen.
    reader(*run, "--out", tmp_path / "b", "--checkpoint-every", 48)
    path, tokens, text = python(
        reader,
        f"""
from itertools import islice
llm = veizik.load("smollm2_135m")
tokens = list(islice(llm.generate(llm.tokenize(b"{PARIS}"), temp=0), {count}))
result = llm.model_path, tokens, llm.detokenize(tokens).decode()
""",
    )
    assert path == record["weights"]["path"]
    assert tokens == list(SavedRun.load(tmp_path / "b").tokens)
    assert text == record["text"]
    assert "Paris" in text


def test_code_for_llama_cpp_python_runs_and_leaves_the_pack_unchanged(user, tmp_path):
    (tmp_path / "llama_cpp.py").write_text("raise SystemExit('the wrong copy')")
    found = python(
        user,
        """
first = veizik.load("Qwen3.5-0.8B", mode="ultrafast", n_ctx=256, n_threads=-1, seed=1)
import llama_cpp
from llama_cpp import Llama, LlamaGrammar
grammar = LlamaGrammar.from_string('root ::= "yes" | "no"')
reply = first.create_chat_completion([{"role": "user", "content": "Well?"}], grammar=grammar)
second = veizik.load("qwen35_0p8b", weights=first.model_path, mode="low-memory")
result = {
    "file": llama_cpp.__file__,
    "real": type(first) is type(second) is Llama,
    "reply": reply["choices"][0]["message"]["content"],
    "streamed": len(list(second("Hello", max_tokens=3, stream=True))),
    "settings": [
        [m.n_ctx(), m.n_threads, m.context_params.type_k, m.model_params.use_extra_bufts]
        for m in (first, second)
    ],
    "mapped": [m.model_params.load_mode == llama_cpp.LLAMA_LOAD_MODE_MMAP for m in (first, second)],
}
""",
        cwd=tmp_path,
        LLAMA_CPP_LIB_PATH=str(tmp_path),
    )
    engine = check_engine(user.home)  # Refuses an added or changed file.
    assert found["file"] == str(engine.bindings / "llama_cpp" / "__init__.py")
    assert found["real"]
    assert found["reply"] in ("yes", "no")
    assert found["streamed"] > 1
    f16, q8_0 = 1, 8
    assert found["settings"] == [[256, 1, f16, True], [4096, 1, q8_0, False]]
    assert found["mapped"] == [False, False]  # A mapped file that shrinks would kill the caller.


def test_logits_are_reserved_for_one_token_unless_an_option_needs_them_all(reader):
    code = """
def buffer_mib(**options):
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        llm = veizik.load("smollm2_135m", n_ctx=1024, verbose=True, **options)
        llm("word " * 600, max_tokens=2, logprobs=1 if options else None)
        llm.close()
        os.dup2(stderr, 2)
        log.seek(0)
        return float(re.search(rb"compute buffer size = *([0-9.]+)", log.read())[1])
result = buffer_mib(), buffer_mib(logits_all=True)
"""
    usual, for_all = python(reader, f"import os, re, tempfile{code}")
    logits_mib = 512 * 49152 * 4 / 2**20
    assert usual < logits_mib / 2 < logits_mib <= for_all


def test_another_llama_cpp_is_refused(reader, tmp_path):
    (tmp_path / "llama_cpp.py").touch()
    code = """
import llama_cpp
try:
    veizik.load("qwen35_0p8b")
except veizik.UsageError as error:
    result = error.message
"""
    assert str(tmp_path / "llama_cpp.py") in python(reader, code, cwd=tmp_path)


def at_home(user, monkeypatch):
    for name in ("VEIZIK_HOME", "VEIZIK_CACHE"):
        monkeypatch.setenv(name, user.env[name])
    monkeypatch.delenv("VZ_WEIGHTS", raising=False)


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        ("qwen35_0p9b", {}, veizik.UsageError),
        (None, {}, veizik.UsageError),
        ("qwen35_0p8b", {"mode": "warp"}, veizik.UsageError),
        ("qwen35_0p8b", {"n_ctx": "4096"}, veizik.UsageError),
        ("qwen35_0p8b", {"model_path": "other.gguf"}, veizik.UsageError),
        ("qwen35_0p8b", {"lora_path": "adapter.gguf"}, veizik.UsageError),
        ("qwen35_0p8b", {"weights": "/no/such.gguf"}, veizik.InputError),
    ],
)
def test_a_wrong_request_is_a_typed_error(reader, monkeypatch, model, options, error):
    at_home(reader, monkeypatch)
    with pytest.raises(error):
        veizik.load(model, **options)


def test_the_guard_comes_before_any_engine_code(cli, world, user, tmp_path, monkeypatch):
    flip_a_bit(check_engine(user.home).bindings / "llama_cpp" / "llama.py")
    monkeypatch.setattr("veizik.api.loading.import_from", lambda *folders: pytest.fail("imported"))
    for who, error in (
        (cli, veizik.UnavailableError),
        (user, veizik.IntegrityError),
        (world.new_user(tmp_path / "new", activated=False), veizik.NotActivatedError),
    ):
        at_home(who, monkeypatch)
        with pytest.raises(error):
            veizik.load("qwen35_0p8b")


def test_the_public_names_are_the_documented_ones():
    kinds = [name for name in vars(errors) if name.endswith("Error")]
    classes = ("Device", "ModelInfo", "Server", "Status", "Update")
    assert sorted(veizik.__all__) == sorted([*kinds, *classes, "load", "__version__"])
    assert all(hasattr(veizik, name) for name in veizik.__all__)


def test_importing_the_package_imports_only_the_errors(cli):
    ours = python(cli, "result = sorted(m for m in sys.modules if m.startswith('veizik'))")
    assert ours == ["veizik", "veizik_base", "veizik_base.errors", "veizik_base.hints"]


def test_an_alias_and_the_models_sampling_are_the_defaults_of_calls(user):
    with (user.folder / "config.toml").open("a") as config:
        config.write('[models.poet]\nmodel = "qwen35_0p8b"\ncontext = 768\ntemperature = 0\n')
        config.write('system = "Answer in rhyme, always."\n')
    code = """
def text(llm, **options):
    return llm("Hello", max_tokens=12, **options)["choices"][0]["text"]
def chat(llm, *first, **options):
    messages = [*first, {"role": "user", "content": "Hello"}]
    reply = llm.create_chat_completion(messages, max_tokens=12, **options)
    return reply["choices"][0]["message"], reply["usage"]
system = {"role": "system", "content": "Answer in rhyme, always."}
assert poet.n_ctx() == 768
assert text(poet) == text(plain, temperature=0) != text(poet, temperature=5, seed=1)
assert chat(poet) == chat(plain, system, temperature=0)
assert chat(poet, {"role": "system", "content": "No."})[1] != chat(poet)[1]

generate, result = plain.generate, {}
plain.generate = lambda *tokens, **options: result.update(options) or generate(*tokens, **options)
chat(plain, top_p=0.5)
result = [result[name] for name in ("temp", "top_k", "top_p", "presence_penalty")]
try:
    chat(plain, response_format={"type": "json_schema", "json_schema": {"schema": {}}})
except veizik.UsageError as error:
    result.append(error.hint)
"""
    loads = 'poet, plain = veizik.load("poet"), veizik.Device().load("qwen35_0p8b")'
    *sampling, hint = python(user, loads + code)
    assert sampling == [0.7, 20, 0.5, 1.5]
    assert "json_schema" in hint
