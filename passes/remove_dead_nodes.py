"""Removes the nodes and weights on which no output of a rank depends."""

import autoparallel as ap

from .communication import is_ordered


@ap.register_pass("remove_dead_nodes")
class RemoveDeadNodes(ap.Pass):
    """Remove unused nodes, except for communication, which other ranks may wait for."""

    def run(self, parts: ap.Parts) -> bool:
        changes = [program.main_block.remove_dead_nodes(program.pinned, is_ordered) for program in parts]
        return any(changes)
