import pytest
from PIL import Image

from tests.support import tiny_qwen
from tests.support.gguf_files import rewrite


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """The three parts of a model that is not the catalogue's. Copy them before changing them."""
    path = tmp_path_factory.mktemp("split") / "Tiny-Q8_0.gguf"
    return rewrite(tiny_qwen.dense(any_token=True).gguf(), path, parts=3)


@pytest.fixture
def image(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    return tmp_path / "a.png"
