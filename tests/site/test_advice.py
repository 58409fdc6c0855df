"""A hint is worded for its reader by the marks on its commands, and never by its text."""

import pytest

from veizik import site as site_module
from veizik.site import TOKEN_FILE, Site, policy
from veizik.site.advice import word
from veizik_base.hints import Command, Hint, InstallCommand, LicenceCommand, run, sentences
from veizik_installer.store import Store

REPAIR, ACTIVATE = run(InstallCommand("repair")), run(LicenceCommand("activate"))


def test_an_ordinary_install_gets_the_plain_wording(cli):
    assert word(cli.home, REPAIR) == "Run `veizik repair`."
    assert word(cli.home, ACTIVATE) == "Run `veizik activate`."


def test_a_system_install_gets_the_administrators_commands_once(cli):
    account = cli.home.on_system()
    assert word(account, word(account, REPAIR)) == "Run `sudo veizik repair --system`."
    assert word(Site.of_system(), ACTIVATE) == "Run `sudo veizik activate --system`."
    assert word(account, ACTIVATE).startswith("An administrator must do this. Run `sudo ")


@pytest.mark.parametrize(
    "advice",
    ["`veizik remove mine`", Hint("`veizik update` is a name"), run(Command("remove mine"))],
)
def test_text_and_an_accounts_own_commands_are_never_reworded(cli, advice):
    assert word(cli.home.on_system(), advice) == advice


def test_a_container_is_not_told_to_activate(cli, monkeypatch, tmp_path):
    monkeypatch.setenv(TOKEN_FILE, "token")
    monkeypatch.setitem(site_module.EPHEMERAL_STATES, "token", tmp_path)
    assert "renews by itself" in word(cli.home, ACTIVATE)
    assert word(cli.home, REPAIR) == "Run `veizik repair`."


def test_replacing_a_hint_keeps_the_message_beside_it(cli, monkeypatch, tmp_path):
    joined = sentences("The lease ran out.", ACTIVATE)
    assert word(cli.home.on_system(), joined).startswith("The lease ran out. An administrator")
    monkeypatch.setenv(TOKEN_FILE, "token")
    monkeypatch.setitem(site_module.EPHEMERAL_STATES, "token", tmp_path)
    assert word(cli.home, joined).startswith("The lease ran out. This process renews")


def test_a_policy_that_names_the_publisher_shortens_the_advice(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(policy, "POLICY_FILE", tmp_path / "policy.toml")
    policy.POLICY_FILE.write_text(f'source = "/srv"\nroot_sha256 = "{"a" * 64}"')
    advice = word(cli.home, str(Store(cli.home.data).nothing_installed()))
    assert advice == "No engine is installed.\nRun `veizik install`, which follows the policy."
