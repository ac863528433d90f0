"""Programs that were written for the release keep working: its interface may only grow."""

import importlib.util
import json
from pathlib import Path

import pytest

from tests.release.interface import SECTIONS, describe

RELEASED = json.loads((Path(__file__).with_name("files") / "interface.json").read_text())


def breaks(released, current):
    """One line for each entry that is gone, or that changed in a way that a program could feel."""
    found = [f"{name} is gone" for name in released if name not in current]
    for name in released.keys() & current.keys():
        for key, then in released[name].items():
            if not compatible(key, then, now := current[name].get(key)):
                found.append(f"{name}: {key} was {then}, and is {now}")
    for name in current.keys() - released.keys():
        if current[name].get("required") and name.rpartition(" ")[0] in released:
            found.append(f"{name} is new, and required")
    return sorted(found)


def compatible(key, then, now):
    if key == "parameters":
        return now is not None and takes_the_same_calls(then, now)
    if key in ("bases", "choices", "fields"):
        return set(then) <= set(now or ())
    if key == "required":
        return then or not now
    if key == "type":
        return now in (then, None)  # a field that is null this time shows no type
    return now == then


def takes_the_same_calls(then, now):
    def by_position(parameters):
        return [name for name, kind, *_ in parameters if kind.startswith("positional")]

    def by_name(parameters):
        return {name: rest for name, *rest in parameters if not rest[0].startswith("var")}

    def variadic(parameters):
        return {kind for _, kind, *_ in parameters if kind.startswith("var")}

    old, new = by_name(then), by_name(now)
    return (
        by_position(now)[: len(by_position(then))] == by_position(then)
        and variadic(then) <= variadic(now)
        and all(
            name in new
            and new[name][0] in (kind, "positional_or_keyword")
            and default in ([], new[name][1:])
            for name, (kind, *default) in old.items()
        )
        and all(default for name, (_, *default) in new.items() if name not in old)
    )


@pytest.fixture(scope="module")
def interface(launcher):
    worker = launcher.spawn("tests.release.interface:Interface")
    yield worker
    worker.kill()


@pytest.mark.parametrize("section", SECTIONS)
def test_nothing_that_was_released_is_gone_or_changed(interface, section):
    if section in ("lightning", "transformers") and not importlib.util.find_spec(section):
        pytest.skip(f"needs {section}")
    assert RELEASED[section]
    assert breaks(RELEASED[section], interface.call(section)) == []


@pytest.mark.parametrize(
    ("function", "allowed"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, new=0, *, c=2, newer=0: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=3, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
    ],
)
def test_a_signature_may_change_only_so_that_old_calls_work(function, allowed):
    released = describe("f", lambda a, b=1, *, c=2: None)
    assert (breaks(released, describe("f", function)) == []) == allowed


def test_additions_pass_and_removals_fail():
    released = {"run": {}, "run --codec": {"choices": ["a", "b"], "required": False}}
    grown = released | {"run --codec": {"choices": ["a", "b", "c"]}, "run --new": {}}
    assert breaks(released, grown) == []
    assert breaks(grown, released) == [
        "run --codec: choices was ['a', 'b', 'c'], and is ['a', 'b']",
        "run --new is gone",
    ]
    assert breaks(released, released | {"run --new": {"required": True}})
