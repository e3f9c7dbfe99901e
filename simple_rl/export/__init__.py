"""A policy as a file that runs without this package: ONNX, or C."""
