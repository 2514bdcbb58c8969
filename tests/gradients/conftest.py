from support.kernel_fixtures import backend, fastest_backend, general_backend  # noqa: F401
