"""A caller's GemmConfig is obeyed, or refused with the reason."""

import pytest
import torch
from support.gemm import check_gemm
from support.gemm_recipes import FIXED_FP16, FIXED_INT8, RAGGED, RECIPES
from support.machine import HAS_GPU, INTERPRETED, needs_hopper

import octile
from octile import GemmConfig


def check_obeyed(backend, recipe, config, sizes):
    _, call = check_gemm(backend, **recipe.but(config=config).arguments(*sizes))
    assert (call.config.block_m, call.config.block_n, call.config.block_k) == config.tile
    assert config.stages in (None, call.config.stages)


@pytest.mark.kernels
@pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="the reference has no tiles")
@pytest.mark.parametrize(
    "config", [GemmConfig((16, 32, 16), 2, 2, swizzle=1), GemmConfig((32, 16, 64), 4, 3, 3, "tensor")], ids=str
)
def test_portable_obeys(config):
    check_obeyed("portable", FIXED_FP16, config, (135, 40, 70))


HOPPER_CONFIGS = {
    "smallest": (FIXED_FP16, GemmConfig((64, 64, 64), warps=4, stages=2, swizzle=1)),
    "flat": (FIXED_INT8, GemmConfig((64, 256, 128), swizzle=3)),
    "192 wide": (FIXED_FP16, GemmConfig((128, 192, 64), warps=8, swizzle=64)),
    "tall": (FIXED_FP16, GemmConfig((256, 128, 64), warps=8, stages=3, swizzle=4, unit="tensor")),
    "pieces, for its stages": (FIXED_FP16, GemmConfig((128, 160, 64), stages=5)),
}


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("name", HOPPER_CONFIGS)
def test_hopper_obeys(name):
    check_obeyed("hopper", *HOPPER_CONFIGS[name], (3300, 3112, 391))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("bf16", GemmConfig((128, 160, 64), stages=5)),
        ("e4m3 blocks", GemmConfig((128, 192, 128), stages=4)),
        ("e4m3 blocks", GemmConfig((128, 160, 128))),
        ("bf16 int8 weights", GemmConfig((320, 64, 64))),
        ("bf16 int8 weights", GemmConfig((192, 128, 64), stages=6)),
        ("bf16 int8 weights", GemmConfig((128, 128, 64))),
    ],
    ids=str,
)
def test_hopper_takes_the_configs_of_the_first_release(name, config):
    pytest.importorskip("triton")
    keywords = RECIPES[name].but(config=config).keywords(*RAGGED)
    (kernel,) = octile.support(octile.gemm, **keywords, backend="hopper", arch="sm_90").kernels
    assert "x".join(map(str, config.tile)) in kernel


IMPOSSIBLE = [
    (GemmConfig(tile=(100, 128, 64)), "tile"),
    (GemmConfig(tile=(128, 128, 8)), "tile"),
    (GemmConfig(tile=(1024, 1024, 64)), "tile"),
    (GemmConfig(tile=(128, 128, 64), stages=40), "stages|shared memory"),
    (GemmConfig(warps=3), "warps"),
    (GemmConfig(warps=64), "warps"),
]


@pytest.mark.parametrize(("config", "reason"), IMPOSSIBLE, ids=str)
def test_impossible_config_is_refused(gpu_backend, config, reason):
    with pytest.raises(ValueError, match=reason):
        octile.gemm(**FIXED_FP16.but(config=config).keywords(*RAGGED), backend=gpu_backend)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tile", [(256, 256, 64), (256, 192, 64), (32, 128, 64), (128, 128, 32)], ids=str)
def test_hopper_refuses_tiles_that_it_lacks(tile):
    with pytest.raises(ValueError, match="tile"):
        octile.gemm(**FIXED_FP16.but(config=GemmConfig(tile)).keywords(*RAGGED), backend="hopper")


def test_default_config_changes_nothing():
    a, b = torch.randn(5, 7), torch.randn(7, 6)
    assert torch.equal(octile.gemm(a, b, config=GemmConfig()), octile.gemm(a, b))
