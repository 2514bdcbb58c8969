"""The calls behind all of a version 1 file's kernels."""

from collections.abc import Callable
from typing import Any

from octile.runtime.packs.version1 import attention, gemm, rows
from octile.runtime.packs.version1.specs import Guess, Helpers, OldKernel, parse_kernel

MOST_KERNELS = 8192  # matching helper kernels to main ones takes quadratic time

_BY_ROLE: dict[str, Callable[[OldKernel, Helpers], Guess]] = {
    **dict.fromkeys(("prefill", "encoder", "decode"), attention.guess),
    "merge": attention.guess_merge,
    "gemm": gemm.guess,
    "rows": rows.guess,
    "cache": rows.guess_cache,
}


def guess_calls(records: list[Any]) -> list[Guess]:
    """Return a guess for each main kernel, and one with no calls for each helper kernel that belongs to none."""
    if len(records) > MOST_KERNELS:
        raise ValueError(f"it has {len(records)} kernels, and version 1 may have at most {MOST_KERNELS}")
    kernels = list(dict.fromkeys(map(parse_kernel, records)))
    helpers, guesses = Helpers(kernels), []
    for kernel in (each for each in kernels if each.role in _BY_ROLE):
        try:
            guesses.append(_BY_ROLE[kernel.role](kernel, helpers))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, StopIteration) as error:
            raise ValueError(f"the spec of {kernel.name!r:.200} fits no call: {error!r:.200}") from error
    return guesses + [Guess(each, []) for each in kernels if each.role not in _BY_ROLE and each not in helpers.matched]
