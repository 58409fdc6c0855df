"""A vendor with the real engine and a running licence service, for tests of whole machines."""

from contextlib import contextmanager

from tests.support.daemon import Daemon
from tests.support.enrolment import new_token
from veizik_installer import updates
from veizik_installer.publish import Publisher
from veizik_installer.store import Store


class Vendor:
    """`customer` is a home that has the engine and weights, and a lease from another service."""

    def __init__(self, customer, daemon):
        self.customer, self.daemon = customer, daemon
        self.release, store = customer.home.embedded / "release", Store(customer.home.data)
        self._publisher = Publisher(customer.home.embedded / "publisher")
        self._publisher.amend(daemon.url, daemon.authority, self.release)
        updates.check(store)
        self.version = store.require().pack.version
        self.source = ("--source", self.release, "--root-sha256", store.origin().root_sha256)

    def withdraw(self):
        self._publisher.withdraw(self.version, self.release)


@contextmanager
def selling(world, folder):
    with Daemon(folder) as daemon:
        yield Vendor(world.new_user(folder / "customer"), daemon)


def token_file(daemon, key, name, **limits):
    """Make an enrolment token, and return the file that holds it."""
    path = daemon.folder / f"{name}.token"
    path.write_text(new_token(daemon, key, name=name, **limits))
    return path
