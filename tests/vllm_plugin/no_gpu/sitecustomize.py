"""Starts each process of an engine that has no GPU.

vLLM prepares a step's inputs and samples in Triton kernels, so Triton's interpreter is switched on before anything
imports Triton. The variable is then removed, which leaves Octile on its reference: that is far quicker.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import triton.language as tl
from support.interpreter import speed_up_interpreter
from triton import knobs
from triton.runtime import interpreter

knobs.propagate_env = False
knobs.runtime.interpret = True
del os.environ["TRITON_INTERPRET"]
speed_up_interpreter()


def _argument(value, convert=interpreter._implicit_cvt):
    """Triton 3.6's interpreter fails on a bool argument, which vLLM's drafting passes."""
    if isinstance(value, bool):
        return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
    return convert(value)


interpreter._implicit_cvt = _argument


def platform():
    return "no_gpu_platform.NoGpuPlatform"
