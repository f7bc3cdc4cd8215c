"""The built-in ops, one module per family: shape inference, SPMD rule, lowering, gradient and traits.

The modules register into the lower layers as an external package would. All of them are imported here.
"""

from importlib import import_module
from pkgutil import iter_modules

from autoparallel.ir.registry import OpRegistry

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

OpRegistry.mark_built_ins_loaded()
