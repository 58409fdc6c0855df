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
        "download_connections = 65",
        "download_rate = 0",
        'download_rate = "fast"',
        'weights_check = "off"',
        "guard = false",
        "x =",
        'sandbox = "false"',
        "gpu = -1",
        "gpu = true",
        'gpu = "first"',
        "gpu_variables = 1",
        "gpu_variables.A = true",
        "gpu_variables.A = 0.5",
        'gpu_variables.A = "\\u0000"',
        'gpu_variables."A=B" = 1',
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


def read(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    return Config.read(tmp_path / "config.toml")


@pytest.mark.parametrize(
    ("written", "gpu"), [("0", 0), ('"1"', 1), ('"1, 0"', "1,0"), ('"None"', "none")]
)
def test_gpu_settings_are_taken_as_the_flag_takes_them(tmp_path, written, gpu):
    config = read(tmp_path, f'gpu = {written}\nsandbox = false\n[gpu_variables]\nA = 1\nB = "x"')
    assert config == Config(gpu=gpu, sandbox=False, gpu_variables={"A": "1", "B": "x"})


def test_numbers_in_quotes_are_taken_as_their_flags_take_them(tmp_path):
    text = 'threads = "2"\n[models.a]\ncontext = "32K"\ntop_p = "0.5"\nsystem = "7"'
    config = read(tmp_path, text)
    assert config.threads == 2
    assert config.models["a"] == {"context": 32768, "top_p": 0.5, "system": "7"}


def test_dots_and_curly_quotes_are_free_in_text_and_comments(tmp_path):
    words = "a." * 99 + "\u201cb\u201d"
    for quote in ('"', "'", '"""', "'''"):
        text = f'# {words} "\n[models.a]\nsystem = {quote}{words}{quote}'
        assert read(tmp_path, text).models["a"]["system"] == words


@pytest.mark.parametrize("key", ["a." * 20_000, '"a" . ' * 9000, "'#'.\t" * 9000], ids=len)
@pytest.mark.parametrize("form", ["{}a = 1", "[{}a]", "[[{}a]]", 'x = {{y = "\\"", {}a = 1}}'])
def test_a_key_of_many_parts_never_reaches_the_parser(tmp_path, key, form):
    with pytest.raises(UsageError, match=r"config\.toml: line 4: a key has too many dots"):
        read(tmp_path, f'z = """\n#""""\n# """\n{form.format(key)}')
