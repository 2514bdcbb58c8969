from importlib.util import find_spec

# vLLM needs an environment of its own, which `make test-vllm` builds.
collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]
