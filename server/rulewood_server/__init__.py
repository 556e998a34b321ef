"""Serves predictions from the stored ONNX graphs."""
