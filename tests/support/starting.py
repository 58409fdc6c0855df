"""Runs the checks of a start in the test's own process."""

from veizik.engine.start import verified_model
from veizik.guard.verify import ModelRequest
from veizik_base.report import SILENT


def guard(site, name, reporter=SILENT, **options):
    return verified_model(site, ModelRequest(name, **options), reporter)
