import importlib.util

if importlib.util.find_spec("triton"):
    from support.packs import empty_runtime, fake_compiler, launched  # noqa: F401
