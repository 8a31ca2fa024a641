"""docs/api.md lists exactly the public names. So none is added by accident, and none disappears unnoticed."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text()


def documented():
    """For each section, the entries of its table's first column: a name, and its parameters if they are shown."""
    sections = re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL)
    return {
        title: dict(re.findall(r"`(\w+)(\(.*?\))?`", "".join(re.findall(r"^\|(.*?)\|", body, re.MULTILINE))))
        for title, body in sections
    }


SECTIONS = documented()


def public_names(owner):
    return set(owner.__all__) if inspect.ismodule(owner) else {name for name in dir(owner) if name[0] != "_"}


@pytest.mark.parametrize("title", SECTIONS)
def test_the_reference_lists_exactly_the_public_names(title):
    assert set(SECTIONS[title]) == public_names(resolve_name(title))


@pytest.mark.parametrize("title", SECTIONS)
def test_every_listed_name_exists_with_the_parameters_shown(title):
    owner = resolve_name(title)
    for name, parameters in SECTIONS[title].items():
        member = getattr(owner, name)
        if parameters:
            assert re.findall(r"\w+", parameters) == list(inspect.signature(member).parameters), name
        if inspect.ismodule(member) and hasattr(member, "__all__"):
            assert f"{title}.{name}" in SECTIONS
