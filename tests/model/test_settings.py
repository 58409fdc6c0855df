import pytest

from veizik.model.catalogue import BUNDLED_CATALOGUE, find_model, read_catalogue
from veizik.model.settings import ModelSettings, settings_for, with_sampling
from veizik.prompt.sampling import sampling_settings
from veizik_base.errors import UsageError

MODELS = read_catalogue(BUNDLED_CATALOGUE).models


def find_settings(config, name):
    model = find_model(MODELS, config.target(name))
    return model, settings_for(config, name, model)


def load(cli, text):
    cli.folder.mkdir()
    (cli.folder / "config.toml").write_text(text)
    return cli.home.config


def test_an_alias_has_its_model_s_settings_and_its_own(cli):
    config = load(
        cli,
        '[models."Qwen3.5-9B"]\ncontext = 512\nmode = "Fast"\ntop_k = 3\n'
        '[models.Coder]\nmodel = "qwen35_9b"\nsystem = "Be brief."\ntop_k = 5\n',
    )
    model, settings = find_settings(config, "coder")
    assert model.key == "qwen35_9b"
    assert settings == ModelSettings(
        context=512, mode="fast", system="Be brief.", sampling={"top_k": 5}
    )
    assert sampling_settings(with_sampling(model, settings), {}) == sampling_settings(
        model, {"top_k": 5}
    )
    assert find_settings(config, "qwen35_9b")[1].sampling == {"top_k": 3}
    assert find_settings(config, "qwen35_4b")[1] == ModelSettings()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("models = 3", "heading"),
        ("[models.a]\ncontext = true", "whole number"),
        ("[models.a]\ntemperature = nan", "from 0 to 100"),
        ("[models.a]\ntemprature = 1", "no setting 'temprature'"),
        ("[models.Qwen3.5-9B]\ncontext = 64", "needs quotes"),
        ("[models.a]\nstop = [1]", "stop must be a list"),
        ('[models.a]\ntemplate = "{{ .Prompt }}"', "template must be"),
        ('[models.a]\ntemplate = "gone.jinja"', "template can't be read"),
        ('[models.a]\npooling = "max"', "mean, cls, last"),
        ('[models.a]\nmessages = [{role = "user"}]', "messages must be"),
        ('[models.a]\nmodel = "b"\npooling = "last"', "belongs in the table of 'b'"),
        ("[models.a]\n[models.A]", "two tables"),
        ('[models.a]\nmodel = "b"\n[models.b]\nmodel = "a"', "not the alias"),
        ('[models.qwen35_9b]\nmode = "quick"', "no mode 'quick'"),
    ],
)
def test_a_mistake_is_named(cli, text, reason):
    with pytest.raises(UsageError, match=rf"config\.toml.*{reason}"):
        find_settings(load(cli, text), "qwen35_9b")
