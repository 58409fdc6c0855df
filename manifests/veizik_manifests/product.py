"""The name under which a vendor sells, and the address at which its customers get help."""

from __future__ import annotations

import re

from veizik_base.errors import UsageError
from veizik_base.hints import Hint, Support, parts_of
from veizik_base.schema import Schema
from veizik_manifests.manifest import ENGINE_PRODUCT, ENGINE_SUFFIX

MAX_NAME, MAX_SUPPORT = 60, 200
# Matches control characters, lone surrogates and the marks that reorder the text around them.
UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")

_MAX_PACK_WORD = 40
_SUPPORT_LABEL = "Support: "
_EMAIL = r"[\w.+-]+@[\w-]+(\.[\w-]+)+"


class Product(Schema, frozen=True):
    """Either value is empty until the vendor sets it."""

    name: str = ""
    support: str = ""

    def changed(self, name: str | None, support: str | None) -> Product:
        """Return a copy in which None keeps a value, and empty text clears it.

        Raises UsageError if a value is too long or can't be printed.
        """
        return Product(
            self.name if name is None else _checked(name, "product's name", MAX_NAME),
            self.support if support is None else _checked(support, "support address", MAX_SUPPORT),
        )

    @property
    def pack_word(self) -> str:
        """The part of an engine pack's name that says whose it is, such as `acme-chat-engine`."""
        import unicodedata

        letters = unicodedata.normalize("NFKD", self.name.casefold())
        plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
        word = "-".join(re.findall("[a-z0-9]+", plain)).removesuffix(ENGINE_SUFFIX)
        word = word[: _MAX_PACK_WORD - len(ENGINE_SUFFIX)].rstrip("-")
        return word + ENGINE_SUFFIX if word else ENGINE_PRODUCT

    @property
    def link(self) -> str:
        """The support address as an https or mailto link, or empty if it is neither."""
        if re.fullmatch(rf"(?i)https://[^\s/\\]\S*|mailto:{_EMAIL}(\?\S*)?", self.support):
            return self.support
        return f"mailto:{self.support}" if re.fullmatch(_EMAIL, self.support) else ""

    def with_support(self, hint: str) -> str:
        """Add the name and support address to a hint from `ask_vendor`, unless it has them."""
        contact = f"{self.name} ({self.support})" if self.name and self.support else ""
        contact = contact or self.name or self.support
        asks = any(isinstance(part, Support) for part in parts_of(hint))
        if not (contact and asks) or _SUPPORT_LABEL in hint:
            return hint
        return Hint(hint, f" {_SUPPORT_LABEL}{contact}")


def _checked(text: str, what: str, limit: int) -> str:
    text = text.strip()
    if len(text) > limit or UNPRINTABLE.search(text):
        raise UsageError(
            f"The {what} may have {limit} characters at most, and no control characters.",
            "Give a shorter one, on one line.",
        )
    return text
