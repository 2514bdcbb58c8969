"""Every name, signature and flag of each release is still there. Additions that break no caller are allowed."""

import ast
import json

import interface
import pytest
import torch
from samples import FILES_OF_0_1, FILES_OF_0_2

INTERFACES = {files.name: json.loads((files / "interface.json").read_bytes()) for files in (FILES_OF_0_1, FILES_OF_0_2)}
MODULES = [(version, name) for version, each in INTERFACES.items() for name in each if name.startswith("octile")]
each_release = pytest.mark.parametrize("release", INTERFACES.values(), ids=INTERFACES)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameter_breaks(released, now, options=None):
    """Yield each way in which a released call could fail or change. `options` are what `**options` took."""
    positional = [name for name, (kind, _) in released.items() if kind in POSITIONAL]
    if list(now)[: len(positional)] != positional:
        yield f"the first parameters were {positional}"
    kinds = {kind for kind, _ in now.values()}
    for name, (kind, default) in released.items():
        if kind in VARIADIC:
            spelled_out = kind == "VAR_KEYWORD" and options and options.keys() <= now.keys()
            if kind not in kinds and not spelled_out:
                yield f"the variadic {name} is gone"
        elif name not in now or now[name][0] != kind or default not in (None, now[name][1]):
            yield f"{name} was {kind} with the default {default}"
    for name in now.keys() - released.keys():
        kind, default = now[name]
        if default is None and kind not in VARIADIC:
            yield f"{name} is new and required"
        elif name in (options or {}) and (kind == "POSITIONAL_ONLY" or default != options[name]):
            yield f"{name} was a keyword with the default {options[name]}"
        elif kind in POSITIONAL and any(kind == "VAR_POSITIONAL" for kind, _ in released.values()):
            yield f"{name} takes a position that was variadic"


def member_breaks(released, now):
    for name, member in released.items():
        if isinstance(member, dict) and isinstance(now.get(name), dict):
            yield from (f"{name}: {each}" for each in parameter_breaks(member, now[name]))
        elif now.get(name) not in (member, "field" if member == "property" else member):
            yield f"{name} is gone, or is another kind of member"


@pytest.mark.parametrize(("version", "module"), MODULES)
def test_names_and_signatures(version, module):
    if module == "octile.compat.transformers":
        pytest.importorskip("transformers")
    release, now = INTERFACES[version], interface.describe_module(module)
    assert not release[module].keys() - now.keys()
    for name, released in release[module].items():
        if released:
            options = release["options"].get(name)
            assert not list(parameter_breaks(released["parameters"], now[name]["parameters"], options)), name
            assert not list(member_breaks(released.get("members", {}), now[name].get("members", {}))), name


@each_release
def test_members_of_results(release):
    now = interface.describe_results(FILES_OF_0_1 / "report.json")
    for name, released in release["results"].items():
        assert not list(member_breaks(released, now[name])), name


@each_release
def test_options_are_taken_and_their_defaults_change_nothing(release):
    with interface.calls_with_options() as calls:
        for name, (function, arguments) in calls.items():
            defaults = {option: ast.literal_eval(default) for option, default in release["options"][name].items()}
            assert torch.equal(function(*arguments, **defaults), function(*arguments)), name


@each_release
def test_commands_and_flags(release):
    commands = interface.describe_commands()
    assert not release["commands"].keys() - commands.keys()
    for name, released in release["commands"].items():
        old, new = (dict(enumerate(each["arguments"])) | each["options"] for each in (released, commands[name]))
        assert {key: new.get(key) for key in old} == old, name
        assert not [key for key in new.keys() - old.keys() if new[key]["required"]], name


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda a, b=1, *, c=2, new=None, **options: None, False),
        (lambda a, b=1, new=None, *, c=2, **keywords: None, False),
        (lambda a, b=1, *, causal=False, c=2: None, False),
        (lambda a, b=1, *, causal=True, c=2: None, True),
        (lambda a, b=1, *, c=2: None, True),
        (lambda x, b=1, *, c=2, **options: None, True),
        (lambda a, new=None, b=1, *, c=2, **options: None, True),
        (lambda a, *, b=1, c=2, **options: None, True),
        (lambda a, /, b=1, *, c=2, **options: None, True),
        (lambda a, b=0, *, c=2, **options: None, True),
        (lambda a, b=1, *, c, **options: None, True),
        (lambda a, b=1, **options: None, True),
        (lambda a, b=1, *, c=2, new, **options: None, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(function, breaks):
    released, now = map(interface.describe_parameters, (lambda a, b=1, *, c=2, **options: None, function))
    assert any(parameter_breaks(released, now, {"causal": "False"})) == breaks
