import codecs

import pytest

from veizik.site.config import Config
from veizik_base.errors import UsageError


@pytest.mark.parametrize(
    "data", [codecs.BOM_UTF8 + b"threads = 3\r\n", "threads = 3\r\n".encode("utf-16")]
)
def test_settings_read_the_same_however_they_were_saved(cli, data):
    cli.folder.mkdir()
    (cli.folder / "config.toml").write_bytes(data)
    assert cli.home.config.threads == 3


@pytest.mark.parametrize(
    "text",
    [
        "threads = 0",
        'weights_check = "off"',
        "guard = false",
        "x =",
        "x = " + "[" * 5000,
        "threads = " + "9" * 5000,
    ],
    ids=lambda text: text[:20],
)
def test_wrong_setting_names_the_file(cli, text):
    cli.folder.mkdir()
    (cli.folder / "config.toml").write_text(text)
    with pytest.raises(UsageError, match=r"config\.toml"):
        Config.read(cli.folder / "config.toml")
