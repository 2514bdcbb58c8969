from launch.conftest import fake  # noqa: F401
