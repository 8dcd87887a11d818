"""The kernel check, which holds a back end's kernels to `reference` at one model's shapes, on its own device.

`tracer` finds the distinct calls that the model makes. The other modules turn each call into cases, and `verdict` runs
those. Only linear layers use the model's own tensors. All else is seeded noise, so that each tolerance follows from the
rounding alone.
"""
