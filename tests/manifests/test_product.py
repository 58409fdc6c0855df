"""A vendor's name and support address, as values."""

import pytest

from veizik_base.errors import UsageError
from veizik_base.fields import Fields
from veizik_base.hints import InstallCommand, ask_vendor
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
    assert PackId.read(Fields(pack.to_json(), "It")).product == word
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


@pytest.mark.parametrize(
    "advice",
    [
        "Choose one of those, or ask the vendor to add it.",
        "Contact its vendor.",
        "Nothing was installed. Tell the publisher.",
        "Check both. The vendor can reset the password.",
        "Check the source and the digest with the publisher.",
        "Send it to the vendor, then run `veizik activate --offline-lease FILE`.",
    ],
)
def test_advice_that_sends_the_reader_to_the_vendor_gets_the_contact_once(advice):
    product = Product("Acme", "help@example.com")
    once = product.with_contact(advice)
    assert once == product.with_contact(once) == f"{advice} Support: Acme (help@example.com)"
    assert Product().with_contact(advice) == advice


def test_other_text_is_left_alone():
    for text in ("Run `veizik update`.", "The publisher has withdrawn engine 1.0.0.", "In vendor/"):
        assert Product("Acme", "help@example.com").with_contact(text) == text


def test_only_a_marked_hint_gets_the_support_address_and_it_keeps_its_commands():
    product, update = Product("Acme", "help@example.com"), InstallCommand("update")
    hint = ask_vendor("Run ", update, ", or tell the vendor.")
    once = product.with_support(hint)
    assert once == product.with_support(once) == f"{hint} Support: Acme (help@example.com)"
    assert any(part is update for part in once.parts)
    assert Product().with_support(hint) == hint
    assert product.with_support("Tell the vendor.") == "Tell the vendor."
