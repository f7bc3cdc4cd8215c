"""Builds the optimizers' updates, as PyTorch defines them. Scalar factors are inputs, computed by the trainer."""

from collections.abc import Callable, Sequence

from autoparallel.autodiff import SymbolicTensor
from autoparallel.formats.training import Coefficient, OptimizerSpec

type CoefficientLookup = Callable[[Coefficient], SymbolicTensor]


def build_update(
    optimizer: OptimizerSpec, states: Sequence[SymbolicTensor], gradient: SymbolicTensor, coefficient: CoefficientLookup
) -> list[SymbolicTensor]:
    """Return the next values of `states`, which are a weight and its moments.

    Each is computed after the last read of the value that it replaces.
    """
    weight, *moments = states
    if not moments:
        return [weight * coefficient(Coefficient.WEIGHT_SCALE) - gradient * coefficient(Coefficient.RATE)]
    mean_increment = gradient * coefficient(Coefficient.NEW_MEAN)
    if optimizer.name == "sgd":
        old_momentum = moments[0] * coefficient(Coefficient.OLD_MEAN)
        momentum = old_momentum + (mean_increment + weight * coefficient(Coefficient.DECAY))
        return [weight - momentum * coefficient(Coefficient.RATE), momentum]
    mean = moments[0] * coefficient(Coefficient.OLD_MEAN) + mean_increment
    # The longer term comes first, so that no more than two temporaries of the weight's size are alive at once.
    square_increment = gradient * coefficient(Coefficient.NEW_SQUARE) * gradient
    square = square_increment + moments[1] * coefficient(Coefficient.OLD_SQUARE)
    delta = mean / (square.op("Sqrt") + coefficient(Coefficient.EPSILON)) * coefficient(Coefficient.RATE)
    return [weight * coefficient(Coefficient.WEIGHT_SCALE) - delta, mean, square]
