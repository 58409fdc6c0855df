"""A private model runs only under a licence that names it, whatever its weights are called."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.device.test_start import Starter
from tests.support.daemon import PASSWORD
from veizik.device.lease import obtain_lease
from veizik.guard.permission import licensed_as
from veizik.library.importing import check_name
from veizik.model.catalogue import Catalogue
from veizik.model.lookup import KnownModels
from veizik.model.model import Local, Model, Service, Variant
from veizik.model.store import WeightsStore
from veizik_base.errors import IntegrityError, NotAllowedError, UsageError
from veizik_licensing.daemon import stock, vendor
from veizik_manifests.catalogue import File

SECRET, SHARED = "1" * 64, "2" * 64


def files(*digests):
    return tuple(Variant((File("d", 1, digest),), "q8_0", path=Path("/d")) for digest in digests)


ACME = Model(
    "acme",
    "Acme Pro",
    ("acme-7b",),
    source=Service("1.0.0", "1.0.0"),
    variants=files(SECRET, SHARED),
)
CATALOGUE = Catalogue((ACME, Model("open", "Open", variants=files(SHARED))), allow_import=True)


def add_import(home, name, digest):
    WeightsStore(home).save_import(Model(name, name, source=Local(), variants=files(digest)))


def start(starter, name):
    names = licensed_as(KnownModels(CATALOGUE, starter.home).find(name), CATALOGUE)
    return obtain_lease(starter.home, starter.installed, names)


@pytest.mark.parametrize(
    ("models", "covered"),
    [
        ([], {"open", "mine", "also-public"}),
        (["acme"], {"acme"}),
        (["open", "copy"], {"open"}),
        (["all", "acme"], {"open", "mine", "also-public", "acme", "copy"}),
    ],
)
def test_what_a_licence_covers(simple, models, covered):
    starter = Starter(simple, models=models)
    imports = {"mine": "3" * 64, "copy": SECRET, "also-public": SHARED}
    for name, digest in imports.items():
        add_import(starter.home, name, digest)
    for name in ("acme", "open", *imports):
        with nullcontext() if name in covered else pytest.raises(NotAllowedError):
            start(starter, name)


def test_private_weights_under_a_public_name_need_the_private_licence(simple):
    starter = Starter(simple)
    add_import(starter.home, "open", SECRET)
    with pytest.raises(NotAllowedError, match=r"not cover acme\. It covers every public model"):
        start(starter, "open")
    simple.do(vendor.amend, starter.key, {"models": ["all", "acme"]})
    assert start(starter, "open").coverage == "every public model, acme"


@pytest.mark.parametrize("name", ["acme", " ACME-7b", "acme pro"])
def test_no_import_takes_a_private_name(name):
    with pytest.raises(UsageError, match="private model"):
        check_name(CATALOGUE, name)


def test_import_from_before_the_model_loses_the_name(cli):
    for name in ("acme", "acme-7b"):
        add_import(cli.home, name, "3" * 64)
        known = KnownModels(CATALOGUE, cli.home)
        assert (known.find(name).key, known.find(name).source) == ("acme", ACME.source)
    assert known.named == list(CATALOGUE.models)


def test_issue_and_amend_warn_of_a_model_that_is_not_known(simple, cli, tmp_path):
    stock.attach(simple.service, str(tmp_path / "weights"))
    stock.record(simple.service)
    (tmp_path / "weights" / "acme").mkdir(parents=True)  # It is released after the service starts.
    options = ("--state", simple.state, "--json", "--models")
    owner = ("--owner", "Jo", "--password-stdin")
    issued = cli("licensing", "issue", *owner, *options, "All, ACME,Qwen3.5-2B", stdin=PASSWORD)
    assert (issued.json()["models"], issued.err) == (["all", "acme", "qwen35_2b"], "")
    amended = cli("licensing", "amend", issued.json()["id"], *options, "acmee")
    assert amended.json()["models"] == ["acmee"]
    assert "no model 'acmee'" in amended.err
    assert "Did you mean acme?" in amended.err


def test_a_damaged_public_model_does_not_free_a_private_one_with_the_same_first_part():
    split = Variant((File("a", 1, SHARED), File("b", 1, SECRET)), "q8_0")
    private = Model("acme", "Acme", source=ACME.source, variants=(split,))
    damaged = Model("open", "open", variants=files(SHARED, "3" * 64))
    catalogue = Catalogue((damaged, private), True, {"open": IntegrityError("changed")})
    assert "acme" in licensed_as(
        Model("mine", "mine", source=Local(), variants=(split,)), catalogue
    )
