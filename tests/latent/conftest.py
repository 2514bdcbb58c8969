from support.kernel_fixtures import backend, general_backend  # noqa: F401
