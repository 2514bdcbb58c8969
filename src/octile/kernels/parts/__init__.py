"""Pieces that both kernel families share.

Gluon can call a Triton function as long as it creates no tensor and calls no `dot`, so these only do arithmetic on
what they are given.
"""
