"""Reduces a name to what someone would type in search of it."""

import unicodedata

# Unicode does not split these letters into a plain one and a mark.
_PLAIN = str.maketrans("\u0131øłđðħ\u2018\u2019\u02bc\u2013\u2014", "iolddh'''--")
_JOINED = str.maketrans({"æ": "ae", "œ": "oe"})


def searchable(text: str) -> str:
    """Return `text` without case, accents, or curly apostrophes and long dashes."""
    split = unicodedata.normalize("NFKD", text).casefold().translate(_PLAIN).translate(_JOINED)
    return "".join(it for it in split if not unicodedata.combining(it))
