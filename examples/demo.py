"""Splits a small transformer over a 2x2 mesh, runs it as four processes, and compares it with the unsplit model."""

import sys
import tempfile
from pathlib import Path

import transformer

import autoparallel as ap


def main() -> int:
    model = transformer.build(qkv="split", tied=True, cache=True)
    parts = ap.partition(model, mesh="2x2")
    print(parts.summary)

    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory, "transformer.2x2")
        parts.save(output_directory)
        print("\nRunning four ranks against ONNX Runtime on the unsplit model:\n")
        report = ap.verify(model, output_directory, threads=1)
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
