"""Reads observations from standard input, and prints an action for each. Needs only onnxruntime."""

import sys

import onnxruntime

session = onnxruntime.InferenceSession("policy.onnx")
state = [[0.0] * session.get_inputs()[1].shape[1]]
for line in sys.stdin:
    observation = [[float(number) for number in line.split()]]
    action, state, refused = session.run(None, {"observation": observation, "state": state})
    if refused[0]:
        print("a bad reading: holding still", file=sys.stderr)
    print(*action[0])
