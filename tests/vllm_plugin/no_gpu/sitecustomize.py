"""Starts each process of an engine that has no GPU.

vLLM prepares a step's inputs and samples in Triton kernels, so Triton's interpreter is switched on before anything
imports Triton. The variable is then removed, which leaves Octile on its reference: that is far quicker.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

from triton import knobs

knobs.propagate_env = False
knobs.runtime.interpret = True
del os.environ["TRITON_INTERPRET"]


def platform():
    return "no_gpu_platform.NoGpuPlatform"
