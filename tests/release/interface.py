"""Describe the public interface of whichever Octile is imported, by way of its public modules alone."""

import dataclasses
import inspect
import os
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import torch
import typer
from support.ranks import LOOPBACK

import octile
from octile import distributed
from octile.bench import read_report
from octile.cli import app

MODULES_OF_0_1 = (
    "octile",
    "octile.bench",
    "octile.cli",
    "octile.compat.flash_attn",
    "octile.compat.sdpa",
    "octile.compat.transformers",
    "octile.distributed",
    "octile.models",
)
MODULES_OF_0_2 = (*MODULES_OF_0_1, "octile.compat.bert_padding", "octile.compat.flash_attn_interface")
_OPERATORS = ("__bool__", "__getitem__")


def describe_parameters(function):
    """Each parameter's kind and the repr of its default, which is None for a required one."""
    return {
        name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def describe_members(cls):
    """The parameters of each public method that Octile defines, and "field" or "property" for each attribute."""
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "octile"]
    names = {name for base in own for name in vars(base) if name[0] != "_" or name in _OPERATORS}
    members = {name: getattr(cls, name) for name in sorted(names)}
    described = {name: describe_parameters(each) if callable(each) else "property" for name, each in members.items()}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return described | {field.name: "field" for field in fields}


def describe_module(name):
    """The parameters and, for a class, the members of each public name. Any other object has neither."""

    def describe(value):
        if inspect.isclass(value):
            return {"parameters": describe_parameters(value), "members": describe_members(value)}
        return {"parameters": describe_parameters(value)} if inspect.isfunction(value) else {}

    module = import_module(name)
    return {name: describe(getattr(module, name)) for name in module.__all__}


def describe_results(report_path):
    """The members of the types that have no public name, but that public functions return."""
    q = torch.zeros(1, 1, 1, 16)
    with octile.trace() as calls:
        octile.attention(q, q, q)
    group = read_report(report_path).groups[0]
    results = {
        "trace()": calls,
        "trace()[0]": calls[0],
        "support()": octile.support(octile.attention, q, q, q),
        "read_report().groups[0]": group,
        "read_report().groups[0].measurements[0]": group.measurements[0],
    }
    return {name: describe_members(type(result)) for name, result in results.items()}


@contextmanager
def calls_with_options():
    """Valid positional arguments for each function that takes some of `attention`'s options as `**options`."""
    qkv = torch.linspace(-1, 1, 384).view(1, 4, 3, 2, 16)
    pages = qkv.view(2, 3, 2, 2, 16)
    paged = qkv[:, :1, 0], octile.PagedCache(*pages), torch.tensor([[2, 0]]), torch.tensor([3])
    calls = {
        "packed_attention": (octile.packed_attention, [qkv]),
        "paged_attention": (octile.paged_attention, paged),
        "ring_attention": (distributed.ring_attention, qkv.unbind(2)),
        "sharded_decode": (distributed.sharded_decode, paged),
    }
    with patch.dict(os.environ, LOOPBACK):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield calls
    finally:
        torch.distributed.destroy_process_group()


def describe_commands(command=None, path="octile"):
    """Each command's arguments in order, and its options under every spelling."""

    def describe(parameter):
        default = None if parameter.default is None else str(getattr(parameter.default, "value", parameter.default))
        return {
            "required": parameter.required,
            "default": default,
            "repeats": parameter.multiple or parameter.nargs == -1,
            "takes a value": not getattr(parameter, "is_flag", False),
        }

    command = command or typer.main.get_command(app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    flags = {flag: describe(each) for each in options for flag in (*each.opts, *each.secondary_opts)}
    described = {path: {"arguments": list(map(describe, arguments)), "options": flags}}
    for name, child in getattr(command, "commands", {}).items():
        described |= describe_commands(child, f"{path} {name}")
    return described
