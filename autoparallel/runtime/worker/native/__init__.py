"""The native executor: a rank's whole program is one ONNX Runtime session, with collectives as C custom ops."""
