"""The compiler driver, its result `Parts`, the pass manager, and the writer of the output directory."""

from autoparallel.compiler.driver import annotate, partition
from autoparallel.compiler.parts import Parts
from autoparallel.compiler.pass_manager import Pass, PassManager, new_pass, register_pass
from autoparallel.compiler.pass_selection import DEFAULT_PASSES

__all__ = ["DEFAULT_PASSES", "Parts", "Pass", "PassManager", "annotate", "new_pass", "partition", "register_pass"]
