"""Brings the spellings of a model's name to one form, in which names are compared."""

import re
from urllib.parse import unquote

HUB_PREFIX = r"(?i)\A(?:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://)"
_OWNER_REPO = r"(?a)(\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_REPOSITORY = rf"{_OWNER_REPO}/?(?::(.{{1,255}}))?"
_HUB_PAGE = rf"{_OWNER_REPO}/(?:tree/main/?|(?:blob|resolve)/main/([^?]{{1,255}})(?:\?.*)?)"


def split_hub_name(name: str) -> tuple[str, str] | None:
    """Split `OWNER/REPO[:QUANT]` into its two halves. Return None for any other name.

    The address of a file on the Hub gives its repository and its path.
    """
    if "/" not in name:
        return None
    rest = re.sub(HUB_PREFIX, "", name.strip())
    found = re.fullmatch(_REPOSITORY, rest) or re.fullmatch(_HUB_PAGE, unquote(rest))
    if not found or ".." in found[1] or "--" in found[1]:
        return None
    return found[1], found[2] or ""


def plain_name(name: str) -> str:
    """Return a name in lower case, and a name on the Hub as `owner/repo[:quant]`."""
    repo, quant = split_hub_name(name) or (name.strip(), "")
    return (repo if quant.casefold() in ("", "latest") else f"{repo}:{quant}").casefold()
