"""The ONNX forms of ATen ops that no declared op stands for. See ops/onnx.py."""
