"""A vendor sells a fine-tune as an adapter and settings over a base. The weights are random."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import lora, tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.damage import flip_a_bit
from tests.support.hub import FakeHub
from tests.support.serving import serving
from veizik.vendor.models import NewModel, add_model
from veizik_base.errors import UsageError
from veizik_base.report import SILENT
from veizik_installer.publish import Publisher
from veizik_installer.store import Store
from veizik_licensing.daemon.service import initialise

STOCK = "qwen35_0p8b"


@pytest.fixture
def shop(user, tmp_path):
    """Turn the user's own publisher into a vendor with a licence service."""
    state, service = user.home.embedded / "publisher", tmp_path / "service"
    publisher, release, weights = Publisher(state), tmp_path / "release", tmp_path / "paid"
    authority, model = initialise(service).authority, tiny_qwen.dense()
    with daemon_process(service, "--weights", weights) as daemon, FakeHub() as hub:
        hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        shutil.copytree(user.home.embedded / "release", release)
        publisher.amend(daemon.url, authority, release)
        root = Store(user.home.data).require().root_sha256

        def sign(key, version, path, **options):
            new = NewModel(key=key, version=version, paths=[path], **options)
            add_model(publisher, user.home, new, SILENT)

        def sell(*model, **options):
            sign(*model, **options)
            publisher.release(release, weights_to=str(weights))

        def customer(name, models, source=release):
            folder = tmp_path / name
            cli = Cli(folder, hub.env(folder) | {"VEIZIK_CACHE": folder / "cache"})
            cli("install", "--source", source, "--root-sha256", root)
            (folder / "config.toml").write_text("threads = 1\n")
            terms = ("--owner", name, "--models", models, "--password-stdin", "--json")
            key = user("licensing", "issue", "--state", service, *terms, stdin=PASSWORD).json()
            login = ("--key", key["key"], "--password-stdin", "--key-store", "file")
            cli("activate", *login, stdin=PASSWORD)
            return cli

        yield SimpleNamespace(**locals())


def text(cli, model, *flags):
    return cli("run", model, "Hello", "--tokens", 8, "--json", *flags).json()["text"]


def files(cli, model):
    return cli("show", model, "--json").json()["files"]


def test_private_adapter_over_a_catalogue_model(shop, tmp_path):
    folder, adapter = lora.peft_folder(tmp_path / "peft"), lora.gguf_file(tmp_path / "a.gguf")
    add = ("publish", "model", "add", "tune", "--version", "1.0.0", "--state", shop.state)
    both = lora.peft_folder(shutil.copytree(shop.model.checkpoint, tmp_path / "both"))
    assert "--base MODEL" in shop.user(*add, both, code=3).err
    assert f"adapter over {STOCK}" in shop.user(*add, folder, "--base", STOCK).out
    shop.publisher.release(shop.release, weights_to=str(shop.weights))
    assert [path.stat().st_size for path in shop.weights.glob("tune/*")] == [adapter.stat().st_size]
    assert not list(shop.release.glob("*.gguf"))

    other = shop.customer("other", "all")
    other("pull", "tune", code=74)
    other("pull", STOCK, "--mode", "quality")
    other("import", "copy", adapter, "--base", STOCK)
    assert "does not cover tune" in other("run", "copy", "Hi", code=74).err
    other("import", "plain", shop.model.gguf())
    plain = text(other, "plain")

    buyer = shop.customer("buyer", "tune")
    shown = buyer("show", "tune", "--json").json()
    assert shown["base"] == STOCK
    assert shown["download_bytes"] == shop.model.gguf().stat().st_size + adapter.stat().st_size
    buyer("fit", "tune")
    buyer("pull", "tune")
    first = text(buyer, "tune")
    assert first != plain
    with serving(buyer, "tune") as server:
        reply = server.complete("Hello", max_tokens=8, temperature=0)
        assert reply.choices[0].text == first

    base, signed = files(buyer, "tune")
    flip_a_bit(Path(signed["path"]))
    buyer("run", "tune", "Hi", code=4)
    buyer("verify", code=4)
    buyer("pull", "tune")
    shop.sell("tune", "1.1.0", lora.gguf_file(tmp_path / "b.gguf", seed=1), base=STOCK)
    buyer("update")
    assert text(buyer, "tune") != first
    assert files(buyer, "tune")[0] == base
    buyer("rollback", "tune")
    buyer("remove", STOCK)
    assert text(buyer, "tune") == first

    buyer("bundle", "tune", "--output", tmp_path / "drive")
    buyer("remove", "tune")
    assert not list(buyer.folder.rglob("*.gguf"))
    buyer("pull", "tune", "--from", tmp_path / "drive", env={"HF_HUB_OFFLINE": 1})
    assert text(buyer, "tune") != first


def test_settings_are_signed_inherited_and_overridden(shop, tmp_path):
    def add(key, version, *rest, **options):
        words = ("publish", "model", "add", key, "--version", version, "--state", shop.state)
        return shop.user(*words, *rest, **options)

    def prompt_tokens():
        reply = buyer("chat", "tune", "Hi", "--json").json()
        assert reply["generated_tokens"] == 3
        return reply["prompt_tokens"]

    file, weights = tmp_path / "settings.toml", shop.model.gguf()
    mistakes = {"temprature = 1": 2, 'model = "x"': 2, 'template = "{{ messages | nothing }}"': 3}
    for mistake, code in mistakes.items():
        file.write_text(mistake)
        add("acme", "1.0.0", weights, "--settings", file, code=code)
    file.write_text('[models.acme]\nsystem = "You talk like a pirate."\nmax_tokens = 3')
    assert "anyone can read `system`" in add("acme", "1.0.0", weights, "--settings", file).err
    assert "Settings: max_tokens, system" in add("acme", "1.1.0", weights, "--public").out
    template = "{% for it in messages %}{{ it.content }}{% endfor %}"
    (lora.peft_folder(tmp_path / "peft") / "chat_template.jinja").write_text(template)
    shop.sell("tune", "1.0.0", tmp_path / "peft", base="acme")

    buyer = shop.customer("buyer", "all,tune")
    buyer("pull", "tune")
    signed = prompt_tokens()
    (buyer.folder / "config.toml").write_text('threads = 1\n[models.tune]\nsystem = ""')
    assert prompt_tokens() <= len("Hi") < signed


def test_adapter_keeps_the_version_of_the_base_that_it_was_signed_over(shop, tmp_path):
    shop.sign("acme", "1.0.0", shop.model.gguf(), private=False)
    shop.sign("tune", "1.0.0", folder := lora.peft_folder(tmp_path / "peft"), base="acme")
    with pytest.raises(UsageError, match="is an adapter over acme"):
        shop.sign("acme", "1.0.0", shop.model.gguf("f16"))
    shop.user("import", "mine", shop.model.gguf())
    with pytest.raises(UsageError, match="could not fetch mine"):
        shop.sign("other", "1.0.0", folder, base="mine")
    shop.publisher.release(shop.release, weights_to=str(shop.weights))
    buyer = shop.customer("buyer", "all,tune")
    buyer("pull", "tune")
    assert files(buyer, "tune")[:1] == files(buyer, "acme")
    buyer("pull", "acme")
    tuned = text(buyer, "tune")

    for version, kind in (("2.0.0", "f16"), ("3.0.0", "bf16")):
        shop.sell("acme", version, shop.model.gguf(kind))
        buyer("update")
    buyer("remove", "acme")
    assert text(buyer, "tune") == tuned
    buyer("bundle", "tune", "--output", tmp_path / "drive")
    buyer("remove", "tune")
    assert not list(buyer.folder.rglob("*.gguf"))
    buyer("pull", "tune", "--from", tmp_path / "drive")
    assert text(buyer, "tune") == tuned

    shop.publisher.withdraw_model("acme", "1.0.0", shop.release)
    buyer("update")
    assert "withdrawn acme 1.0.0" in buyer("run", "tune", "Hi", code=6).err
