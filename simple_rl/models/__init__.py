"""World models, and the simulator that any of them can drive."""
