"""One name means one model in every command."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.library import test_repository
from tests.library.test_repository import HELLO, KEY, NAME, REPO, pull
from tests.support.serving import serving
from tests.support.starting import guard
from veizik.guard.engine import check_engine, known_models
from veizik.guard.verify import ModelRequest, select
from veizik.library.removal import remove_model
from veizik.model.store import WeightsStore
from veizik.serve.pool.library import Library
from veizik.site import policy
from veizik_base.errors import NotAllowedError, UnavailableError, UsageError
from veizik_base.report import SILENT

hub, model, user = test_repository.hub, test_repository.model, test_repository.user
ON_HUB = f"hf.co/{REPO}:Q8_0"
SPELLINGS = (
    ON_HUB,
    f"{REPO}:q8_0",
    f"https://huggingface.co/{REPO}/",
    f"hf.co/{REPO}:latest",
    f"{REPO}:{NAME}",
    f"{REPO}:Tiny-Q8_0",
    f"https://huggingface.co/{REPO}/resolve/main/{NAME}?download=true",
    "Tiny",
)


def configure(user, text):
    (user.folder / "config.toml").write_text(f"threads = 1\n{text}\n")


def selected(user, name):
    return select(user.home, ModelRequest(name, use_settings=True), SILENT)


@pytest.fixture
def allow(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "POLICY_FILE", tmp_path / "policy.toml")
    return lambda *names: policy.POLICY_FILE.write_text(f"models = {json.dumps(names)}")


def test_every_spelling_works_in_the_guard_the_server_the_policy_and_a_table(user, allow):
    pull(user)
    engine = check_engine(user.home)
    for spelling in SPELLINGS:
        allow(spelling)
        configure(user, f'[models."{spelling}"]\ntop_k = 3\n[models.pet]\nmodel = "{spelling}"')
        verified = guard(user.home, KEY, use_settings=True)
        servers = Library.read(user.home, engine), Library.of_one(verified, KEY)
        for name in (spelling, ON_HUB, KEY, "PET"):
            for found in (selected(user, name), *(each.find(name) for each in servers)):
                assert (found.model.key, found.settings.sampling) == (KEY, {"top_k": 3})


def test_a_quantisation_is_named_as_pull_takes_it_and_never_means_another(user, hub, model, allow):
    hub.add(REPO, {"Tiny-UD-Q4_K_XL.gguf": model})
    dynamic = pull(user, f"{REPO}:Q4_K_XL")[0]
    assert selected(user, f"hf.co/{REPO}:Q4_K_XL").model.key == dynamic
    with pytest.raises(UsageError, match="no model"):
        selected(user, ON_HUB)
    hub.add(REPO, {"Tiny-UD-Q4_K_XL.gguf": model, "Tiny-Q4_K_XL.gguf": model})
    plain = pull(user, f"{REPO}:Q4_K_XL")[0]
    allow(f"hf.co/{REPO}:Q4_K_XL")
    assert selected(user, f"hf.co/{REPO}:Q4_K_XL").model.key == plain != dynamic
    with pytest.raises(NotAllowedError):
        selected(user, dynamic)


def test_an_alias_works_in_every_command_but_remove(user):
    configure(user, f'[models.pet]\nmodel = "{ON_HUB}"\nmode = "low-memory"')
    assert user("pull", "pet", "--json").json()["key"] == KEY
    assert user("show", "pet", "--json").json()["key"] == KEY
    assert user("fit", "pet", "--json").json()["model"] == KEY
    assert user("tune", "pet", "--reset", "--json").json()["model"] == KEY
    record = user("run", "pet", *HELLO).json()
    assert (record["model"], record["mode"]) == (KEY, "balanced")
    with serving(user) as served:
        for name in (ON_HUB, "pet"):
            body = {"model": name, "prompt": "Hello", "max_tokens": 1}
            assert served.http.post("/v1/completions", json=body).status_code == 200
        assert user("stop", ON_HUB, "--json").json()["models"] == [KEY]
    assert user("remove", ON_HUB, "--json").json()["key"] == KEY


def test_an_alias_with_an_allowed_name_does_not_get_round_the_policy(user, allow):
    pull(user)
    allow("qwen35_2b", "pet", "hf.co/acme/other")
    for name in ("qwen35_2b", "pet", "acme/other"):
        configure(user, f'[models."{name}"]\nmodel = "{ON_HUB}"')
        with pytest.raises(NotAllowedError, match=KEY):
            guard(user.home, name)
        with pytest.raises(NotAllowedError, match=KEY):
            Library.read(user.home, check_engine(user.home)).find(name)


def test_an_alias_that_hides_a_model_never_makes_a_command_take_the_wrong_one(user):
    pull(user), pull(user, save_as="mine")
    configure(user, f'[models."{KEY}"]\nmodel = "mine"')
    library = Library.read(user.home, check_engine(user.home))
    assert library.find(KEY).model.key == selected(user, KEY).model.key == "mine"
    assert isinstance(library.faults[KEY], UnavailableError)
    with pytest.raises(UsageError, match="Rename the alias"):
        remove_model(known_models(user.home), KEY, SILENT)


def test_a_misspelt_table_gets_a_warning_with_the_near_name(user):
    pull(user)
    configure(user, f'[models.tinny]\ntop_k = 3\n[models."{ON_HUB}"]\ntop_k = 4')
    checks = user("doctor", code=None).out
    assert checks.count("has no effect") == 1
    assert "Did you mean tiny?" in checks
    said = user("chat", KEY, "Hello", "--max-tokens", 1, "--no-stdin").err
    assert said.count("'tinny'. Did you mean tiny?") == 1


@pytest.mark.parametrize("work", ["offer", "remove"])
def test_reading_the_library_takes_work_in_proportion_to_it(user, monkeypatch, work):
    pull(user)
    store, engine, visits = WeightsStore(user.home), check_engine(user.home), []
    pulled = store.imported(KEY)
    for name in ("open", "stat", "glob"):
        real = getattr(Path, name)
        monkeypatch.setattr(
            Path, name, lambda *a, real=real, **k: visits.append(a) or real(*a, **k)
        )

    def count(imports):
        for number in range(imports):
            store.save_import(replace(pulled, key=f"copy{number}"))
            store.save_pulled(f"copy{number}", pulled.variants[0])
        visits.clear()
        if work == "offer":
            assert len(Library.read(user.home, engine).offers) > imports
        else:
            remove_model(known_models(user.home), "copy0", SILENT)
        return len(visits)

    assert count(10) * 10 > count(100)
