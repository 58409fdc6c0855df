"""Commands, flags, JSON keys, exit codes, routes and Python names work as in the newest release.

That release passed the same tests against the one before it.
"""

import json
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.promises import routes, tour
from tests.promises.compare import lost_keys, lost_values
from tests.promises.site import BUILD_SECONDS
from tests.support.released import RELEASED, TODAY
from tests.support.serving import serving

pytestmark = pytest.mark.timeout(BUILD_SECONDS)
DESCRIBE = Path(__file__).with_name("describe.py")


@pytest.fixture(scope="module")
def released(exported):
    return exported(RELEASED[-1])


@pytest.fixture(scope="module")
def old(released):
    return released.run_python(DESCRIBE)


@pytest.fixture(scope="module")
def new():
    return TODAY.run_python(DESCRIBE)


@pytest.fixture(scope="module")
def released_tour(site_of, released):
    return tour.take_apart(site_of(released))


@pytest.fixture(scope="module")
def todays_tour(site_of):
    return tour.take_apart(site_of(TODAY))


@pytest.mark.parametrize("commit", RELEASED, ids=lambda commit: commit[:7])
def test_the_version_is_above_each_released_one(exported, commit):
    """The third number is not enough, since `quickstart` counts a version's packs with it."""

    def major_and_minor(version):
        printed = subprocess.check_output([version.program, "--version"], text=True)
        return [int(number) for number in printed.split()[-1].split(".")[:2]]

    assert major_and_minor(TODAY) > major_and_minor(exported(commit))


def test_the_released_command_and_its_children_import_no_code_of_today(released, cli):
    env = cli.env | {"PYTHONPATH": str(TODAY.source)}
    cli.program = released.program
    with cli.start("verify", "--debug", env=env, cwd=TODAY.source, text=True) as process:
        traceback = process.communicate()[1]
    assert f'File "{released.source}/veizik/' in traceback
    assert f'File "{TODAY.source}/veizik/' not in traceback

    # veizik starts its children with sys.executable, some of them with no environment.
    child = "import json, veizik; print(json.dumps(veizik.__file__))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-Pc', {child!r}], env={{}})"
    for version in (released, TODAY):
        assert Path(version.run_python("-c", parent)).is_relative_to(version.source)


def test_every_command_flag_alias_and_argument_is_kept(old, new):
    lost = lost_values(old["commands"], new["commands"])
    assert [
        it for it in lost if "serve.parameters.--queue.default" not in it
    ] == []  # It is longer.


def test_no_released_command_requires_a_new_parameter(old, new):
    assert not [
        f"{command} {name}"
        for command, before in old["commands"].items()
        for name, parameter in new["commands"][command]["parameters"].items()
        if not parameter["optional"] and name not in before["parameters"]
    ]


def test_public_python_names_keep_their_bases_and_signatures(old, new):
    assert old["names"]["load"]["parameters"]
    assert lost_values(old["names"], new["names"]) == []


def test_the_tour_records_every_command_that_takes_json(old, released_tour):
    reporting = [name for name, it in old["commands"].items() if "--json" in it["parameters"]]
    toured = [f"veizik {line} " for reports in released_tour.reports.values() for line in reports]
    assert reporting
    assert [name for name in reporting if not any(it.startswith(f"{name} ") for it in toured)] == []


def test_json_keys_and_their_types_are_kept(released_tour, todays_tour):
    # Other tests add users to the released tour's site, who record nothing.
    recorded = {user: reports for user, reports in released_tour.reports.items() if reports}
    assert lost_keys(recorded, dict(todays_tour.reports)) == []


def test_failures_keep_their_exit_codes(released_tour, todays_tour):
    assert set(released_tour.exit_codes.values()) == {1, 2, 3, 4, 6, 70, 74, 130}
    assert todays_tour.exit_codes == released_tour.exit_codes


def test_the_licence_service_keeps_its_routes_and_replies(site_of, released):
    site = site_of(released)
    with site.service() as client:
        document = client.get("/openapi.json").json()
        paths = [*document["paths"], *routes.spelt_paths(released)]
        old = routes.ask(client, routes.service_requests(site, paths))
    operations, schemas = routes.openapi_names(document)
    assert {*operations, "POST /sign-in", "GET /static/{name}"} <= old.keys()
    assert old["an order"]["status"] == 201
    old.pop("GET /openapi.json", None)
    old.pop("GET /set-password", None)  # With no link's secret, it is now a page and not an error.

    site = site_of(TODAY)
    with site.service() as client:
        new_operations, new_schemas = routes.openapi_names(client.get("/openapi.json").json())
        assert lost_values(operations | schemas, new_operations | new_schemas) == []
        requests = routes.service_requests(site, paths)
        routes.assert_kept(old, routes.ask(client, {name: requests[name] for name in old}))


def test_serve_keeps_its_routes_and_replies(site_of, released):
    site, requests = site_of(released), routes.serve_requests(routes.spelt_paths(released))
    with serving(site.user("customer").cli, tour.MODEL) as served:
        old = routes.ask(served.http, requests)
    assert {"GET /healthz", f"GET /v1/models/{tour.MODEL}"} <= old.keys()
    assert {old[name]["status"] for name, (*_, body) in requests.items() if body} == {200}

    with serving(site.user("customer", TODAY).cli, tour.MODEL) as served:
        routes.assert_kept(old, routes.ask(served.http, {name: requests[name] for name in old}))


def test_a_greedy_run_of_a_real_model_gives_the_same_text(site_of, released):
    """Each version makes its own pack, and converts and quantises the checkpoint itself."""
    models = json.loads((released.source / "veizik" / "catalogue.json").read_bytes())["models"]
    pins = next(model["checkpoint"] for model in models if model["key"] == "smollm2_135m")
    names = [file["name"] for file in pins["files"]]
    weights = snapshot_download(pins["repo"], revision=pins["revision"], allow_patterns=names)

    def run(version):
        site = site_of(version)
        site.values["weights"] = weights
        # It is long enough for a change in rounding to reach the choice of a token.
        story = "run smollm2_135m 'Once upon a time' --tokens 128 --ignore-eos --weights {weights}"
        return site.user("customer").json(story)

    old, new = run(released), run(TODAY)
    assert old["generated_tokens"] == 128
    assert new["text"] == old["text"]
