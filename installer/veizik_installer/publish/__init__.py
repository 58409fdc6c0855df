"""The publisher's side: keys, signed packs, metadata, and releasing them."""

from veizik_installer.publish.publisher import Publisher

__all__ = ["Publisher"]
