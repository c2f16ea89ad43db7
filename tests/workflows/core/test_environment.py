import os

import pytest

from workflows.core.environment import changed_environment


def test_only_the_named_variables_are_put_back_even_after_an_error(monkeypatch):
    for name in ("REPLACED", "REMOVED", "OTHER"):
        monkeypatch.setenv(name, "before")
    for name in ("ADDED", "ABSENT"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)

    with pytest.raises(KeyError), changed_environment({"REPLACED": "1", "ADDED": "2"}, removed=["REMOVED", "ABSENT"]):
        assert (os.environ["REPLACED"], os.environ["ADDED"]) == ("1", "2")
        assert "REMOVED" not in os.environ
        os.environ["OTHER"] = "after"
        raise KeyError

    assert dict(os.environ) == before | {"OTHER": "after"}
