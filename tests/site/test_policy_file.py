"""Reading policy.toml, as people save it and with their mistakes."""

import pytest

from veizik.site import policy
from veizik.site.policy import Policy
from veizik_base.errors import InputError, UsageError


@pytest.fixture
def read(tmp_path, monkeypatch):
    def reading(text, encoding="utf-8"):
        monkeypatch.setattr(policy, "POLICY_FILE", tmp_path / "policy.toml")
        policy.POLICY_FILE.write_bytes(text.encode(encoding))
        return Policy.read()

    return reading


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_is_read_as_windows_saves_it(read, encoding):
    text = 'source = "/srv/mes modèles"\r\nmodels = [\r\n  "a",\r\n]\r\nallow_import = false\r\n'
    found = read(text, encoding)
    assert found == Policy(
        path=found.path, source="/srv/mes modèles", models=("a",), allow_import=False
    )


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("version = 1.2.0", "not valid TOML"),
        ('models = ["a"', "not valid TOML"),
        ("syslog = false", "not valid TOML"),
        ('version = "1.2"', "three numbers"),
        ("version = 1.2", "three numbers"),
        ('  "models" = "a,b"', "a list of names"),
        ('models = ["a", 1]', "a list of names"),
        ('allow_import = "false"', "true or false"),
        ("allow_import = 0", "true or false"),
        ('source = "relative/folder"', "full path"),
        ('root_sha256 = "abc"', "64 hexadecimal"),
        ('channel = ""', "lower case"),
        ("```toml", "at '```toml'"),
        ("require_sandbox = 1", "true or false"),
        ("channel = \u201cbeta\u201d", "LEFT DOUBLE QUOTATION MARK"),
        ('channel = "beta\u201d', "RIGHT DOUBLE QUOTATION MARK"),
        ('channel\xa0= "beta"', "U.00A0 NO-BREAK SPACE"),
        ("\u200ballow_import = true", "ZERO WIDTH SPACE"),
        pytest.param("a." * 20_000 + "a = 1", "too many dots", id="long key"),
        ("[policy]", "no key 'policy'"),
        ("models.a = true", "a list of names"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, line, reason):
    with pytest.raises(UsageError, match=f"policy.toml, line 4: .*{reason}"):
        read(f"# version = models = policy\n\nsyslog = true\n{line}\n")


def test_a_legacy_encoding_is_named_with_its_line(read):
    with pytest.raises(InputError, match=r"not UTF-8 .* on line 2"):
        read("syslog = true\r\n# Modèles\r\n", "cp1252")


def test_an_unsafe_source_is_named_with_its_line(read):
    with pytest.raises(UsageError, match="line 2: "):
        read('\nsource = "http://mirror.example.com"').choose("source", None)


def test_a_huge_or_deep_file_is_refused(read):
    with pytest.raises(InputError, match="over the limit"):
        read("#" * 70_000)
    with pytest.raises(UsageError, match="too deeply"):
        read("models = " + "[" * 10_000)


def test_an_empty_list_allows_no_model_and_no_list_allows_all(read):
    assert not read("models = []").allows(["a"])
    assert read("").allows(["a"])


def test_a_name_on_the_hub_is_allowed_in_any_spelling(read):
    policy = read('models = ["https://huggingface.co/Acme/Tiny:Q8_0"]')
    assert policy.allows(["acme/tiny:q8_0"])
    assert not policy.allows(["acme/tiny:q4_0", "acme/tiny"])
