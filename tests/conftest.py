import pytest
from hypothesis import settings

from tests.support.cli import Cli

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    """The command, on a machine where nothing is installed."""
    return Cli(tmp_path / "home")
