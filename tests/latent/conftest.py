import pytest
from support.kernel_fixtures import TESTED, general_backend  # noqa: F401
from support.latent import skip_on_hopper


@pytest.fixture(params=TESTED)
def backend(request):
    skip_on_hopper(request.param)
    return request.param
