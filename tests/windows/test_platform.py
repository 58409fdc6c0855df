"""Runs the cases in `inside.py` with the Python for Windows."""

from pathlib import Path


def test_the_platform_package_works_under_wine(machine):
    options = ("-q", "--noconftest", "-p", "no:cacheprovider", "-o", "addopts=", "--capture=sys")
    done = machine.python()("-m", "pytest", *options, Path(__file__).with_name("inside.py"))
    assert " passed" in done.out and "skipped" not in done.out
