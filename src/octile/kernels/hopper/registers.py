"""Warpgroups start with equal shares of the registers, and then the helpers' group gives most of its own away."""

_GRAIN = 8
FEWEST_REGISTERS = 24


def launch_registers(consumers: int, consumer_registers: int, *helper_registers: int) -> int:
    """The share, for each thread, that covers what the consumers and each group of helpers end up with."""
    groups = (consumer_registers,) * consumers + helper_registers
    return -(-sum(groups) // (_GRAIN * len(groups))) * _GRAIN
