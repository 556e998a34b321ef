"""Writes a model as rules, SQL and ONNX, and checks that they all agree with it."""
