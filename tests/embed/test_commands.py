import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.minilm import EMBEDDER, RERANKER
from tests.support.starting import guard
from veizik.device.licensee import Licensee
from veizik.device.update_check import Latest
from veizik.embed.embedder import Embedder, TooLongError, run
from veizik.embed.lines import MAX_LINE, read_lines
from veizik.embed.session import load_options
from veizik.engine.server import Server
from veizik_base.errors import InputError
from veizik_installer.slots import Withdrawals
from veizik_installer.store import Store


def vectors(result):
    return np.array([json.loads(line) for line in result.out.splitlines()])


def lines_of(data):
    return [line for batch in read_lines(io.BufferedReader(io.BytesIO(data))) for line in batch]


def test_arguments_and_lines_give_the_same_vectors(owner):
    given = vectors(owner("embed", EMBEDDER, "a café", "", "a dog"))
    piped = vectors(owner("embed", "all-MiniLM-L6-v2", stdin="a café\n\na dog\n" * 50))
    assert given.shape == (3, 384)
    assert piped == pytest.approx(np.tile(given, (50, 1)), abs=1e-3)


def test_each_line_is_answered_before_the_input_ends(owner):
    with owner.start("embed", EMBEDDER, "--dimensions", 8, stdin=subprocess.PIPE) as process:
        for line in (b"a\n", b"a second line\n"):
            process.stdin.write(line)
            process.stdin.flush()
            assert len(json.loads(process.stdout.readline())) == 8
        assert process.communicate() == (b"", b"") and process.returncode == 0


def test_short_texts_in_any_language_cost_one_request_to_the_engine(owner):
    verified = guard(owner.home, EMBEDDER, kind=None)
    with Server(verified, load_options(verified)) as server:
        embedder = Embedder(server)
        assert next(embedder.embed(["a cat", "a café", "한국어"]))[0] == "/v1/embeddings"
        with pytest.raises(TooLongError):  # Each syllable becomes three letters.
            run(embedder.embed(["한 " * 100]), server.call)


def test_a_long_line_stops_the_command_after_the_lines_before_it(owner):
    text = f"one\ntwo\n{'cat ' * 300}\nfour"
    result = owner("embed", EMBEDDER, stdin=text, code=2)
    assert len(vectors(result)) == 2 and "Line 3 " in result.err and "--truncate" in result.err
    assert len(vectors(owner("embed", EMBEDDER, "--truncate", stdin=text))) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_lines_are_read_in_any_encoding(encoding, end):
    lines = ["a café 🙂", "", "x\u2028y"] * 9000
    assert lines_of(end.join(lines).encode(encoding)) == lines


@pytest.mark.parametrize("bad", [b"caf\xe9\nmore", b"\xc3", b"a\0b\n", None])
def test_a_line_that_is_no_text_is_named(bad):
    with pytest.raises(InputError, match="Line 2 "):
        lines_of(b"fine\n" + (bad or b"a" * (MAX_LINE + 1)))


@pytest.mark.parametrize(("end", "code"), [("lease", 70), ("withdrawal", 6)])
def test_a_long_job_stops_when_it_may_no_longer_run(owner, user, end, code):
    shutil.copytree(owner.home.state / "weights", user.home.state / "weights", dirs_exist_ok=True)
    with user.start("embed", EMBEDDER, stdin=subprocess.PIPE) as process:
        process.stdin.write(b"first\n")
        process.stdin.flush()
        assert len(json.loads(process.stdout.readline())) == 384
        if end == "lease":
            user("deactivate")
        else:
            withdrawals = Withdrawals((Store(user.home.data).require().pack.version,))
            Licensee.current(user.home).update_check.record(Latest(unrecorded=withdrawals))
        assert (process.communicate(b"second\n")[0], process.returncode) == (b"", code)


def test_embed_needs_a_lease(world, tmp_path):
    world.new_user(tmp_path, activated=False)("embed", EMBEDDER, "a", code=70)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (("run", EMBEDDER, "Hello"), f"veizik embed {EMBEDDER}"),
        (("chat", RERANKER), f"veizik serve {RERANKER}"),
        (("embed", RERANKER, "a"), "/v1/rerank"),
        (("embed", "smollm2_135m", "a"), "veizik chat smollm2_135m"),
        (("tune", EMBEDDER), f"veizik bench {EMBEDDER}"),
    ],
)
def test_the_wrong_job_names_the_right_command(owner, command, advice):
    assert advice in owner(*command, code=2).err


def test_show_and_verify_know_the_models(owner):
    shown = owner("show", EMBEDDER, "--json").json()
    assert (shown["kind"], shown["context"], shown["types"][0]) == ("embedding", 256, "f16")
    owner("verify")


@pytest.mark.parametrize("key", [EMBEDDER, RERANKER])
def test_fit_knows_the_weights_before_they_are_here(owner, cli, key):
    guessed, known = (user("fit", key, "--json").json() for user in (cli, owner))
    assert guessed["weights"] == pytest.approx(known["weights"], rel=0.02)
    assert guessed["kv_cache"] == known["kv_cache"] == 0


@pytest.mark.parametrize("key", [EMBEDDER, RERANKER])
def test_selftest_passes_within_the_planned_memory(owner, key):
    (device,) = owner("selftest", key, "--json").json()["devices"]
    assert device["passed"] and device["memory_bytes"] > device["planned_bytes"] * 0.7


def test_bench_counts_sentences(owner):
    arguments = ("--mode", "low-memory", "--repeats", 1, "--tokens", 4)
    result = owner("bench", EMBEDDER, *arguments)
    assert "Sentences/s" in result.out and "q8_0" in result.out


def test_quickstart_ranks_three_sentences(owner):
    assert "Paris" in owner("quickstart", "--model", RERANKER).out.splitlines()[0]


def test_load_gives_a_llama_that_embeds(owner):
    program = f"""
import json, veizik
print(json.dumps(veizik.load({EMBEDDER!r}).embed(["a cat", "dog " * 600], normalize=True)))
try:
    veizik.load({RERANKER!r})
except veizik.UsageError as error:
    print(error.hint)
"""
    done = subprocess.run([sys.executable, "-c", program], env=owner.env, capture_output=True)
    assert done.returncode == 0, done.stderr
    found, hint = done.stdout.splitlines()
    expected = vectors(owner("embed", EMBEDDER, "--truncate", "a cat", "dog " * 600))
    assert np.array(json.loads(found))[0] == pytest.approx(expected[0], abs=1e-3)
    assert b"/v1/rerank" in hint
