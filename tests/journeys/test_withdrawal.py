"""With the real engine: a device learns of an update or a withdrawal with no command."""

import pytest

from tests.chat.test_session import Recorder, start
from tests.support.daemon import PASSWORD, Daemon
from tests.support.needs import wait_for
from tests.support.serving import QWEN, serving
from veizik.device.licensee import Licensee
from veizik.device.update_check import Latest, Update
from veizik_base.errors import UnavailableError
from veizik_base.platform.locks import locked
from veizik_installer import updates
from veizik_installer.publish import Publisher
from veizik_installer.slots import Withdrawals
from veizik_installer.store import Store


@pytest.fixture
def withdraw(user, tmp_path):
    """Make the user a customer of a real service, and return what withdraws their engine."""
    publisher, release = Publisher(user.home.embedded / "publisher"), user.home.embedded / "release"
    with Daemon(tmp_path) as daemon:
        publisher.amend(daemon.url, daemon.authority, release)
        updates.check(Store(user.home.data))
        licensee = Licensee.current(user.home)
        with licensee.connect() as client:
            licensee.device().activate(client, daemon.issue(lease="4s"), PASSWORD, "file")

        def withdraw():
            publisher.withdraw(Store(user.home.data).require().pack.version, release)
            with locked(licensee.update_check.folder):  # This waits for a check that has begun.
                licensee.update_check.record(Latest())  # The last check was long ago.

        yield withdraw


@pytest.mark.parametrize("arguments", [QWEN, ()], ids=["one model", "on demand"])
def test_an_open_server_stops_answering(user, withdraw, arguments):
    with serving(user, *arguments) as served:
        assert served.post(model=QWEN[0]).status_code == 200
        withdraw()
        wait_for(lambda: served.post(model=QWEN[0]).status_code != 200, "the server to refuse")
        assert "has withdrawn engine" in served.post(model=QWEN[0]).json()["error"]["message"]
    assert "has withdrawn engine" in user("run", *QWEN, "Hello", code=6).err


def test_an_open_chat_stops_answering(user, withdraw):
    with start(user, QWEN[0], mode="quality", max_tokens=2) as chat:
        chat.ask("Hello", Recorder())
        withdraw()
        wait_for(lambda: Store(user.home.data).installed().withdrawn, "the check")
        with pytest.raises(UnavailableError, match="has withdrawn engine"):
            chat.ask("Still there?", Recorder())


def test_a_start_mentions_an_update_once_and_obeys_what_only_this_account_knows(user):
    check = Licensee.current(user.home).update_check
    version = Store(user.home.data).require().pack.version
    hello = ("run", *QWEN, "Hello", "--tokens", 1)
    check.record(Latest(updates=(Update("", version, "9.0.0"),)))
    assert ["engine 9.0.0" in user(*hello).err for _ in range(2)] == [True, False]
    check.record(Latest(unrecorded=Withdrawals((version,))))
    assert "an account that may write" in user(*hello, code=6).err
