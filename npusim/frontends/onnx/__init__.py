"""ONNX as a front end. The onnx package is imported only when a file is read."""
