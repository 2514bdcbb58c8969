"""From the kernels of a version 1 trace or pack back to public calls.

Version 1 stored kernel specs, with no sizes. This package knows those specs as Octile 0.1.0 wrote them and knows the
public API. It knows nothing of today's kernels, so a change to them never calls for a change here.
"""
