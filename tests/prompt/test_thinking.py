import pytest

from veizik.model.model import Model
from veizik.prompt.thinking import cannot_think, thinks_by_default

IMPORTED = Model("mine", "mine")


def engine_with(template, prompt):
    answers = {"/props": {"chat_template": template}, "/apply-template": {"prompt": prompt}}
    return lambda path, body: answers[path]


def test_the_catalogue_s_default_overrides_the_template():
    engine = engine_with("enable_thinking", "<think>\n")
    assert thinks_by_default(Model("a", "a", thinking=False), engine) is False


@pytest.mark.parametrize(
    ("template", "prompt", "thinks"),
    [
        ("enable_thinking", "<think>\n", True),
        ("enable_thinking", "<think>\n\n</think>\n\n", False),
        ("no switch", "assistant\n", None),
    ],
)
def test_an_import_thinks_as_its_template_does(template, prompt, thinks):
    assert thinks_by_default(IMPORTED, engine_with(template, prompt)) is thinks


def test_only_a_described_model_is_known_not_to_think():
    advice = {"plain": {"temperature": 0.2}}
    assert cannot_think(Model("a", "a", sampling=advice))
    assert not cannot_think(Model("a", "a", thinking=False, sampling=advice))
    assert (
        thinks_by_default(Model("a", "a", sampling=advice), engine_with("enable_thinking", ""))
        is None
    )
    assert not cannot_think(IMPORTED)
