"""Where there is a GPU these tests spend its time on the kernels; test_gemm_backends runs the reference there."""

from support.kernel_fixtures import backend, general_backend  # noqa: F401
