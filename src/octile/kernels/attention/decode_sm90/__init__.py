"""Decode attention for Hopper: a few queries over many keys, bound by memory bandwidth."""
