"""The portable kernels with the largest tiles compile for each GPU that is not Hopper, and fit its shared memory."""

import pytest
from offline import GFX942, compile_launch, launches_of
from stress.launches import FAMILIES

from octile.runtime.arguments import flatten
from octile.runtime.gpu import NAMED

GPUS = [*(gpu for gpu in NAMED.values() if gpu.arch != 90), GFX942]
SIZES = 1, 4  # small and large tilings


def planned(call, gpu):
    """Only fp8 may be refused."""
    try:
        return launches_of(call, gpu)
    except ValueError as error:
        if "float8_e4m3fn" not in str(error):
            raise
        return []


@pytest.mark.thorough
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.label)
@pytest.mark.parametrize(
    "family",
    ["backward", "experts", "latent", "latent_write", "heads_of_512", "block_sparse", "gemm_in_8_bits", "tree"],
)
def test_a_family_fits(family, gpu):
    calls = (call for size in SIZES for call in FAMILIES[f"{family}-portable"](size=size, bad=False))
    launches = {(x.kernel, flatten(x.arguments, [])): x for call in calls for x in planned(call, gpu)}
    assert launches
    for launch in launches.values():
        compile_launch(launch, gpu)
