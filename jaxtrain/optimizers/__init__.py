"""A small family of optimizers composed from optax, and wrappers for any optimizer.

``lr`` is a number or a schedule. Each update first multiplies the decayed arrays by
``1 - lr * weight_decay``. They are those of two or more dimensions, except biases: those with
``bias`` in their name, and those of a shape such as ``[channels, 1, 1]``. To choose others, pass
``mask``, a pytree of bools like the parameters or a function that makes one.
"""

from jaxtrain.optimizers.first_order import adam, amsgrad, lookahead, rmsprop, sgd, step_decay
from jaxtrain.optimizers.least_squares.solver import levenberg_marquardt

__all__ = ["adam", "amsgrad", "levenberg_marquardt", "lookahead", "rmsprop", "sgd", "step_decay"]
