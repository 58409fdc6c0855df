"""A vendor's name and support address, as values."""

import pytest

from veizik_base.errors import UsageError
from veizik_base.hints import InstallCommand, ask_vendor
from veizik_base.schema import JsonReader
from veizik_manifests.manifest import PackId
from veizik_manifests.product import Product


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("", "qwen"),
        ("会話", "qwen"),
        ("Acme Chat", "acme-chat-engine"),
        ("Acme Engine", "acme-engine"),
        ("../Zoë's Straße <b>", "zoe-s-strasse-b-engine"),
        ("x" * 32 + " and more", "x" * 32 + "-engine"),
    ],
)
def test_any_name_gives_a_word_that_is_safe_in_an_engine_packs_name(name, word):
    pack = PackId(Product(name).pack_word, "cpu", "1.0.0", "linux-x86_64")
    assert JsonReader("It").convert(pack.to_json(), PackId).product == word
    assert pack.is_engine


@pytest.mark.parametrize(
    ("support", "link"),
    [
        ("https://help.example.com/a?b=c", "https://help.example.com/a?b=c"),
        ("mailto:help@example.com", "mailto:help@example.com"),
        ("help@example.com", "mailto:help@example.com"),
        ("http://help.example.com", ""),
        ("javascript:alert(1)//https://example.com", ""),
        ("//example.com", ""),
        ("https://example.com or call us", ""),
        ("+44 20 7946 0000", ""),
    ],
)
def test_only_https_and_mail_addresses_are_links(support, link):
    assert Product("", support).link == link


@pytest.mark.parametrize("text", ["x" * 201, "two\nlines", "\x1b[2J", "\u202ereversed", "\udcff"])
def test_text_that_could_not_be_shown_is_refused(text):
    for values in ((text, None), (None, text)):
        with pytest.raises(UsageError, match="no control characters"):
            Product().changed(*values)


def test_only_a_marked_hint_gets_the_support_address_and_it_keeps_its_commands():
    product, update = Product("Acme", "help@example.com"), InstallCommand("update")
    hint = ask_vendor("Run ", update, ", or tell the vendor.")
    once = product.with_support(hint)
    assert once == product.with_support(once) == f"{hint} Support: Acme (help@example.com)"
    assert any(part is update for part in once.parts)
    assert Product().with_support(hint) == hint
    assert product.with_support("Tell the vendor.") == "Tell the vendor."
