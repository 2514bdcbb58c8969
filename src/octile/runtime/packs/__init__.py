"""Kernel packs: machine code that was compiled ahead of time."""
