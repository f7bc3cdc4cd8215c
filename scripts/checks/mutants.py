#!/usr/bin/env python3
"""Drops or alters each collective, shard and bias of a split in turn, and counts those that `verify` catches."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel.formats.plan_record import PlanRecord
from autoparallel.verification.placements import find_planned_values
from autoparallel.verification.weights import find_wrong_weights
from tests.support.mutants import apply_mutant, generate_mutants, save_unchecked

KINDS = ("collective", "shard", "bias")


def is_caught(model: Path, program: ap.Program, mesh: ap.ProcessMesh, output_directory: Path) -> bool:
    """Return True if `verify` fails. Check the weights first, because that starts no workers."""
    if any(
        find_wrong_weights(
            output_directory, mesh.size, program, find_planned_values(program, PlanRecord.read(output_directory), mesh)
        )
    ):
        return True
    try:
        return not ap.verify(model, output_directory, threads=1).ok
    except ap.AutoParallelError:  # the ranks fail
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--mesh", default="2")
    arguments = parser.parse_args()
    tried, caught = Counter[str](), Counter[str]()
    for model in arguments.models:
        parts, program = ap.partition(model, arguments.mesh), ap.load(model)
        with tempfile.TemporaryDirectory() as work_directory:
            parts.save(output_directory := Path(work_directory))
            if is_caught(model, program, parts.context.mesh, output_directory):
                sys.exit(f"{model}: the unmodified split does not verify")
            for mutant in list(generate_mutants(parts)):
                with apply_mutant(mutant):
                    save_unchecked(parts, output_directory)
                tried[mutant.kind] += 1
                if is_caught(model, program, parts.context.mesh, output_directory):
                    caught[mutant.kind] += 1
                else:
                    print(f"{model}: missed the {mutant.kind} {mutant.subject}", flush=True)
        print(f"after {model}: " + ", ".join(f"{kind} {caught[kind]} of {tried[kind]}" for kind in KINDS), flush=True)
    return int(caught != tried)


if __name__ == "__main__":
    sys.exit(main())
