"""Text for a model may have a few bad bytes, but binary data is refused."""

import gzip
import random

import pytest

from veizik.cli.shared.text_input import read_prompt_file
from veizik_base.errors import InputError


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"-cafe\r\n+caf\xe9\r\n", "-cafe\n+caf\ufffd\n"),
        ("été".encode("latin-1"), "\ufffdt\ufffd"),
        ("\u201cHello there\u201d".encode("cp1252"), "\ufffdHello there\ufffd"),
        ("日本語".encode()[:-1], "日本\ufffd"),
        ("日本語".encode()[1:], "\ufffd\ufffd本語"),
        ("cats".encode("utf-16")[:-1], "cat\ufffd"),
    ],
)
def test_bad_bytes_are_replaced_with_a_warning(tmp_path, capsys, data, text):
    (tmp_path / "text").write_bytes(data)
    assert read_prompt_file(tmp_path / "text", "file") == text
    assert "is replaced" in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(b"text", mtime=0),
        random.Random(0).randbytes(999).replace(b"\0", b""),
        b"\0" + random.Random(0).randbytes(999),
        b"A long run of text with \xe9 and then \0",
        b"\xff\xd8\xff\xe0",
    ],
    ids=len,
)
def test_binary_data_is_refused(tmp_path, data):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(InputError, match="not UTF-8"):
        read_prompt_file(tmp_path / "data", "file")


def test_chat_answers_about_a_diff_with_a_latin_1_letter(reader):
    asked = ("chat", "qwen35_0p8b", "Review this.", "--max-tokens", 1, "--no-save")
    assert "is replaced" in reader(*asked, stdin=b"+caf\xe9 au lait\n").err
