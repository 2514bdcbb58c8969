"""Random cases of `gemm` and the row operations."""

import random
from functools import cache

import torch
from gemm.test_gemm_random import random_size
from stress.families import family, now_and_then
from support.gemm import check_gemm, guarded_output
from support.gemm_recipes import GENERAL_RECIPES, RAGGED, RECIPES
from support.guards import Guarded
from support.quant import PER_ROW, STATIC, Form
from support.quant_gemm import check_gemm_into_quantized, quantizing_keywords
from support.quant_oracle import E4M3, E5M2
from support.rows import check_norm, check_quantize, norm_inputs, random_rows
from support.tensors import misaligned, with_aligned_rows, with_row_pitch

import octile

HALF, BF16 = torch.half, torch.bfloat16
QUANTS = [
    *(PER_ROW, Form(E4M3, smooth=True), STATIC, Form(group=64), Form(E4M3, group=128, scale_dtype=BF16)),
    *(Form(static="float", rounding="truncate"), Form(E5M2, group=48)),
]
TILES = [(m, n, k) for m in (64, 128, 256) for n in (64, 128, 160, 192, 256) for k in (32, 64, 128)]


@cache
def with_a_tile(recipe, backend, choice, form=None):
    """One that the back end takes. Left to choose, a variant would need a kernel for each tile that a size favours."""
    if backend == "reference":
        return recipe
    with torch.random.fork_rng():  # or a variant's first case would get other numbers than the same seed alone
        keywords = quantizing_keywords(recipe, form, RAGGED) if form else recipe.keywords(*RAGGED)
    if form is None:
        keywords["out"] = guarded_output(dtype=recipe.out, order=recipe.orders[3], **keywords).tensor
    unit = recipe.config and recipe.config.unit
    longest = 256 if backend == "hopper" else 64 if unit or recipe.a.itemsize > 2 else 128
    for tile in random.Random(choice).sample(TILES, len(TILES)):
        config = octile.GemmConfig(tile=tile, unit=unit)
        if max(tile) <= longest and octile.support(octile.gemm, **keywords | {"config": config}, backend=backend):
            return recipe.but(config=config)
    return recipe


def draw_product(rng, backend, traits, form=None):
    """A recipe, and M, N and K. A side of 1, or a K inside one block of scales, would be another kernel."""
    recipe = traits.recipe.but(split_k=2 if traits.sliced else 1)
    recipe = with_a_tile(recipe, backend, traits.tile, form)
    batch = tuple(rng.randint(2, 3) for _ in recipe.batch)
    m, n, k = (1 + random_size(rng) for _ in "mnk")
    m += -m % 16 * ("c" in recipe.orders[2:])
    k += 400 if traits.sliced else 128 * isinstance(recipe.a_scale or recipe.b_scale, tuple)
    return recipe.but(batch=batch, split_k=rng.randint(2, 5) if traits.sliced else 1), (m, n + -n % 32, k)


PRODUCTS = {"recipe": list(RECIPES.values()), "tile": list(range(100)), "sliced": now_and_then(True, off=False)}
BY_ROWS = [x for x in RECIPES.values() if not x.width and x.orders[3] == "r" and not x.batch]


@family(PRODUCTS, portable_only={"recipe": list(GENERAL_RECIPES.values())}, hopper=14, portable=11)
def gemm(rng, backend, traits):
    recipe, sizes = draw_product(rng, backend, traits)
    check_gemm(backend, **recipe.arguments(*sizes))


@family({"recipe": BY_ROWS, "rows": [range(1, 17), range(33, 65)]}, hopper=2)
def gemm_of_few_rows(rng, backend, traits):
    sizes = rng.choice(traits.rows), 32 * rng.randint(5, 40), 128 + random_size(rng)
    check_gemm(backend, **traits.recipe.but(split_k=1).arguments(*sizes))


@family({**PRODUCTS, "recipe": BY_ROWS, "sliced": [False], "quant": QUANTS}, hopper=5, portable=3)
def quantizing_gemm(rng, backend, traits):
    recipe, (m, n, k) = draw_product(rng, backend, traits, traits.quant)
    check_gemm_into_quantized(backend, **quantizing_keywords(recipe, traits.quant, (m, 288 + n, k)))


ROW_LAYOUTS = {
    "aligned": lambda rng, x: with_aligned_rows(x),
    "misaligned": lambda rng, x: misaligned(x, rng.randint(1, 3)),
    "odd pitch": lambda rng, x: with_row_pitch(x, x.shape[-1] + rng.randint(1, 9) | 1),
}
ROWS = {
    "width": [2, 68, 384, 578, 768, 4096, 5120, 20_000],  # a kernel's tile is chosen for it
    "dtype": [HALF, BF16, torch.float32],
    "layout": ["aligned", *ROW_LAYOUTS],
}


def random_shape(rng, width):
    return *rng.choice([(), (2,), (3, 2)]), rng.randint(2, max(min(100_000 // width, 300), 2)), width


@family({**ROWS, "quant": QUANTS, "activation": [None, None, "relu", "gelu", "silu", "swiglu"]}, portable=7)
def quantize(rng, backend, traits):
    x = ROW_LAYOUTS[traits.layout](rng, random_rows(*random_shape(rng, traits.width), dtype=traits.dtype))
    columns = traits.width // (2 if traits.activation == "swiglu" else 1)
    check_quantize(x, traits.quant.quant(columns), backend, traits.activation)


@family(
    {
        **ROWS,
        "name": ["rms_norm", "layer_norm"],
        "quant": [None, None, *QUANTS],
        "residual": [None, HALF, torch.float32],
        "keep": now_and_then(HALF),
    },
    portable=9,
)
def norm(rng, backend, traits):
    shape = random_shape(rng, traits.width)
    inputs = norm_inputs(traits.name, *shape, dtype=traits.dtype, residual=traits.residual)
    inputs["x"] = ROW_LAYOUTS[traits.layout](rng, inputs["x"])
    quant, keep = traits.quant and traits.quant.quant(traits.width), traits.keep and Guarded(shape, traits.keep)
    check_norm(traits.name, backend, **inputs, quant=quant, keep=keep)


FAMILIES = [gemm, gemm_of_few_rows, quantizing_gemm, quantize, norm]
