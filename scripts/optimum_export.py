#!/usr/bin/env python3
"""Runs `optimum-cli export onnx` with the given arguments, on Python 3.14, where optimum-onnx 0.1 raises a TypeError.

Optimum stores `functools.partial` objects as class attributes, and Python 3.14 binds those like methods.
"""

import sys

from optimum.commands.optimum_cli import main
from optimum.exporters.onnx.base import OnnxConfig


def unbind_config_factories(config_class: type) -> None:
    if factory := vars(config_class).get("NORMALIZED_CONFIG_CLASS"):
        config_class.NORMALIZED_CONFIG_CLASS = staticmethod(factory)
    for subclass in config_class.__subclasses__():
        unbind_config_factories(subclass)


if __name__ == "__main__":
    import optimum.exporters.onnx.model_configs  # noqa: F401  # defines the subclasses

    unbind_config_factories(OnnxConfig)
    sys.argv[1:1] = ["export", "onnx"]
    main()
