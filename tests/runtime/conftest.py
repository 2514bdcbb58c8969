import importlib.util

if importlib.util.find_spec("triton"):
    from support.packs import empty_runtime, launched  # noqa: F401
