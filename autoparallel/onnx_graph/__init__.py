"""Queries and rewrites on ONNX protobuf graphs, shared by the compiler and the workers."""
