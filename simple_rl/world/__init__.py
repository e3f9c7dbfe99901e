"""World models, and the simulated env that any of them can drive."""
