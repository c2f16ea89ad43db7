from functools import cache

import pytest

from tests.workflows import rig
from tests.workflows.families import forms
from workflows.conformance import SMALL_AND_BRIEF
from workflows.tools.conformance.tiny_pipeline import TinyPipeline

FORMS = {"14B": forms.like_14b_i2v, "5B": forms.like_5b}


@pytest.fixture(scope="session")
def tiny_pipeline_of(tmp_path_factory):
    """From a recipe's name, with a form of Wan after it or without."""

    @cache
    def made(name):
        (recipe, *form), folder = name.split(), tmp_path_factory.mktemp("specimen")
        keys = [f"model.init_from={FORMS[form[0]](made('wan').folder, folder / 'form')}"] if form else []
        return TinyPipeline(rig.configure(f"+recipe={recipe}", *SMALL_AND_BRIEF, *keys), folder / "pipeline")

    return made
