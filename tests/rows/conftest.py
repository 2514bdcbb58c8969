from support.kernel_fixtures import general_backend  # noqa: F401
