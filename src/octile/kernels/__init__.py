"""The GPU kernels, one folder for each operation, with their tile choices.

`common` serves every family, and `sm90` every Hopper kernel. Gluon can call a Triton function as long as that creates
no tensor and calls no `dot`, so the parts that both back ends share only do arithmetic on what they are given. Only
`arguments.py`, `score_options.py` and the `__init__.py` files can be imported without Triton.
"""
