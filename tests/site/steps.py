"""What an administrator does in several tests."""

from tests.support.daemon import PASSWORD

SYSTEM = "/var/lib/veizik-system"
POLICY = "/etc/veizik/policy.toml"
HELLO = ("Hello", "--tokens", 2, "--threads", 1)


def offer(machine, site, version):
    """Make the machine's source hold that release, and return the source."""
    source = machine.folder / "source"
    source.unlink(missing_ok=True)
    source.symlink_to(site.folder / version)
    return source


def install(account, site, source, *arguments):
    """Install and activate."""
    origin = ("--source", source, "--root-sha256", site.root)
    credentials = ("--key", site.key, "--password-stdin")
    return account("install", *arguments, *origin, *credentials, stdin=PASSWORD, env=site.hub)


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if not path.is_symlink()}
