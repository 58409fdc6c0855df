import signal

import pytest
from hypothesis import settings

from tests.support.cli import Cli
from tests.support.needs import unavailable

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cli(tmp_path):
    """The command, on a machine where nothing is installed."""
    return Cli(tmp_path / "home")


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    from tests.support.world import World

    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture
def user(world, tmp_path_factory):
    """The command, in a home of its own with the engine, a lease and three models."""
    return world.new_user(tmp_path_factory.mktemp("user"))


@pytest.fixture(scope="session")
def reader(world, tmp_path_factory):
    """The same, shared by the tests that change nothing in it."""
    return world.new_user(tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="session")
def postgres_server():
    from tests.support import postgres

    if not postgres.programs():
        unavailable("PostgreSQL is not installed")
    with postgres.running() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support import s3

    with s3.running(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, which this process and its commands are set up to use."""
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server
