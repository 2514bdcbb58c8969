"""A score option that is declared reaches the kernel's name and its arguments, or raises. None is ever ignored."""

from collections import namedtuple

import pytest
import torch
from offline import SM_90, assert_fast_loops, compile_launch, launches_of
from support.machine import thorough_case

import octile
from octile.kernels.attention import dispatch
from octile.kernels.attention.score_options import ScoreOptions
from octile.runtime.arguments import flatten

Q = torch.empty(1, 256, 2, 64, dtype=torch.float16)
EXAMPLES = {"softcap": 30.0, "bias": torch.ones(256, 256), "alibi": torch.ones(2), "sinks": torch.ones(2)}
TREE = torch.ones(256, 256, dtype=torch.bool)


class WithNewOption(namedtuple("Fields", [*ScoreOptions._fields, "temperature"])):
    flags, only = ScoreOptions.flags, ScoreOptions.only


def launch_with(**options):
    (launch,) = launches_of(lambda: octile.attention(Q, Q, Q, **options), SM_90)
    return launch


@pytest.mark.parametrize("name", ScoreOptions._fields)
def test_each_option_changes_the_name_and_the_signature(name):
    plain, launch = launch_with(), launch_with(**{name: (EXAMPLES | {"tree": TREE})[name]})
    assert launch.kernel.name.endswith(f"_{name}")
    assert flatten(launch.arguments, []) != flatten(plain.arguments, [])


def test_flags_keep_their_order_and_a_bool_bias_is_a_mask():
    options = EXAMPLES | {"bias": EXAMPLES["bias"].bool(), "causal": True, "return_lse": True}
    assert launch_with(**options).kernel.name.endswith("_causal_softcap_mask_alibi_sinks_lse")


def test_an_option_that_the_score_mods_lack_raises(monkeypatch):
    usual = dispatch.for_attention

    def with_new_option(args, *others):
        return usual(args._replace(scores=WithNewOption(*args.scores, 2.0)), *others)

    monkeypatch.setattr(dispatch, "for_attention", with_new_option)
    with pytest.raises(NotImplementedError, match="temperature"):
        launch_with()


def test_a_new_option_takes_no_shortcut():
    options = WithNewOption(*ScoreOptions(), 2.0)
    assert options.flags == ("temperature",)
    assert not options.only(*ScoreOptions._fields)


@pytest.mark.parametrize("dim", [thorough_case(64), 128])
def test_a_tree_neither_spills_nor_halves_the_step(dim):
    q, tree = torch.empty(1, 2048, 2, dim, dtype=torch.float16), torch.ones(2048, 2048, dtype=torch.bool)
    (launch,) = launches_of(lambda: octile.attention(q, q, q, tree=tree), SM_90)
    assert launch.kernel.config.block_n == 128
    assert_fast_loops(compile_launch(launch, SM_90))
