import pytest

from tests.support import wine


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with wine.running(tmp_path_factory.mktemp("wine")) as machine:
        yield machine
