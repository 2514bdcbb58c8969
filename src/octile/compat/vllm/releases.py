"""The releases of vLLM that the plug-in is tested with. Its interfaces change between releases, at times silently."""

import vllm

SUPPORTED = ("0.26", "0.36")
RELEASE = ".".join(vllm.__version__.split(".")[:2])


def check_release() -> None:
    if RELEASE not in SUPPORTED:
        raise RuntimeError(
            f"Octile runs in vLLM {' and '.join(SUPPORTED)}, and this is vLLM {vllm.__version__}. "
            "Install one of those, or start vLLM without choosing Octile"
        )
