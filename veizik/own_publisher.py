"""Keeps the publisher that `quickstart` made from expiring. A client has no such publisher."""

from veizik.site import Site
from veizik.site.client import running_client
from veizik_base.errors import VeizikError
from veizik_base.report import Reporter


def refresh_own_publisher(site: Site, reporter: Reporter) -> None:
    """Sign that publisher's metadata again if it is near its expiry. A failure only warns."""
    if site.embedded.is_dir() and not running_client():
        from veizik.vendor.quickstart import refresh_metadata_if_due

        try:
            refresh_metadata_if_due(site, reporter)
        except VeizikError as error:  # The caller may have no need of that publisher.
            reporter.warn(f"This machine's own publisher was not refreshed. {error.message}")
