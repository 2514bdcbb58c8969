"""Work that Triton's interpreter repeats or throws away, and that took two thirds of its time."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def _patch_the_language_once_a_launch():
    """Each call of a jit function searches `triton.language` for built-ins, though the launch has just done so."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        languages = _languages_in(function)
        if languages in patched:
            return None
        patched.add(languages)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


@functools.cache
def _languages_in(function):
    return frozenset(value.__name__ for value in function.__globals__.values() if value is tl or value is tl.core)


def speed_up_interpreter():
    _patch_the_language_once_a_launch()
    # Each 32-bit sum and product is repeated in 64 bits, for an assertion that only a debug build evaluates.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
