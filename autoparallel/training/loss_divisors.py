"""Computes, before a step, the sums over the data by which a model's own loss is normalized."""

from base64 import b64decode
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from autoparallel.errors import InputError
from autoparallel.formats.training import PartialLoss
from autoparallel.formats.values import Value


class StatisticsEvaluator:
    """Runs the graph of `loss` that computes its statistics, such as the number of labels."""

    def __init__(self, loss: PartialLoss) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._statistics = loss.statistics
        self._session = None
        if loss.graph:
            self._session = onnxruntime.InferenceSession(b64decode(loss.graph), options, ["CPUExecutionProvider"])

    def compute_totals(self, feeds: Sequence[Mapping[str, Value]], fractions: Sequence[float]) -> dict[str, float]:
        """Return each statistic over all micro-batches, which have these `feeds` and `fractions` of the rows."""
        totals = {statistic.input: 0.0 for statistic in self._statistics}
        if self._session is None:
            return totals
        for feed, fraction in zip(feeds, fractions):
            try:
                results = self._session.run(None, {spec.name: feed[spec.name] for spec in self._session.get_inputs()})
            except Exception as error:  # ONNX Runtime's exceptions have no common base
                raise InputError(f"The model's loss cannot be computed for these inputs: {error}") from error
            for statistic, result in zip(self._statistics, results):
                scale = fraction if statistic.is_mean else 1
                totals[statistic.input] += np.asarray(result, np.float64).item() * scale
        return totals
