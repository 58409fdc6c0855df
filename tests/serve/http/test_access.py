"""Key files and host names, which need no engine."""

import pytest

from veizik.serve.http.access import Access, read_keys
from veizik_base.errors import InputError, UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_key_file_works_however_it_was_saved(tmp_path, encoding, end):
    path = tmp_path / "my clés.txt"
    path.write_bytes(end.join(["# Zoë's", " sk-one\t", "", "t+w/o=="]).encode(encoding))
    assert read_keys(path) == ["sk-one", "t+w/o=="]


@pytest.mark.parametrize("line", ['"secret"', "secret # mine", "secrét", "secret,other"])
def test_a_line_that_is_no_key_is_named_and_not_shown(tmp_path, line):
    (path := tmp_path / "keys").write_text(f"good\n{line}\n", encoding="utf-8")
    with pytest.raises(InputError, match="Line 2") as refusal:
        read_keys(path)
    assert "secr" not in str(refusal.value).replace(str(path), "")


def test_an_allowed_host_may_be_pasted_as_an_address():
    Access(["https://LLM.example.test:8443/"]).check_source(["llm.example.test"], [])
    with pytest.raises(UsageError, match="not a host name"):
        Access(["*"])
