"""What a vendor is told when terms name models, and deleting a plan."""

from tests.support.shop import Shop
from veizik_base.blobs import blob_name
from veizik_licensing.daemon import stock


def offer(daemon, folder, private):
    blob = folder / blob_name(private, "a" * 64)
    blob.parent.mkdir(parents=True)
    blob.touch()
    stock.attach(daemon.service, str(folder))
    stock.record(daemon.service)


def test_the_api_names_the_models_that_are_taken_away_or_unknown(daemon, tmp_path):
    shop = Shop(daemon)
    offer(daemon, tmp_path / "weights", "acme")
    stock.record_catalogue(daemon.service, ["small", "large"])
    assert shop("PUT", "/plans/own", {"models": ["acme", "smal"]})["unknown_models"] == ["smal"]
    assert shop("PUT", "/plans/own", {"models": ["small"]})["models_removed"] == ["acme", "smal"]
    shop("PUT", "/plans/pro", {})
    sold = shop.sell(plan="own", reference="A1", models=["small", "acme", "acne"])
    assert (sold["unknown_models"], sold["models_removed"]) == (["acne"], [])
    changes = [
        ({"models": ["small", "acme"]}, ["acne"]),
        ({"seats": 2}, []),
        ({"plan": "pro"}, ["acme"]),
        ({"models": ["all", "acme"]}, []),
        ({"models": ["acme", "large"]}, ["all"]),
    ]
    for change, removed in changes:
        amended = shop("PATCH", "/licences/A1", change)
        assert (amended["models_removed"], amended["unknown_models"]) == (removed, []), change


def test_only_an_unused_plan_is_deleted(daemon):
    shop = Shop(daemon)
    shop("PUT", "/plans/a/b", {})
    sold = shop.sell(plan="a/b")
    assert shop("DELETE", "/plans/a/b", status=409)["error"] == "plan_in_use"
    shop("POST", f"/licences/{sold['id']}/revoke")
    assert shop("DELETE", "/plans/a/b")["name"] == "a/b"
    shop("DELETE", "/plans/a/b", status=404)
    assert shop("GET", "/plans")["plans"] == []


def test_the_command_warns_of_a_private_model_that_a_plan_takes_away(simple, cli, tmp_path):
    def vendor(line, **options):
        return cli("licensing", *line.split(), "--state", simple.state, **options)

    offer(simple, tmp_path / "weights", "acme")
    simple.issue(reference="A1", models=["qwen35_2b", "acme"], plan="old")
    vendor("plan set pro")
    warning = vendor("amend A1 --plan pro").err
    assert "no longer covers acme. " in warning and "--models all,acme" in warning
    assert "has 1 licence" in vendor("plan delete pro", code=2).err
