"""Warpgroups start with equal shares of the registers, and then the helpers' group gives most of its own away."""

_GRAIN = 8
FEWEST_REGISTERS = 24


def launch_registers(consumers: int, consumer_registers: int, helper_registers: int) -> int:
    """The share, for each thread, that covers what the groups end up with."""
    return -(-(consumers * consumer_registers + helper_registers) // (_GRAIN * (consumers + 1))) * _GRAIN
