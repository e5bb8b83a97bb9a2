"""Built-in losses, to use as the task of a ``jt.Objective`` or as further terms.

Each gives one value for each row, except ``dice``. In the formulas, ``output`` is the model's
output plus the data's ``offset``, if there is one. If a row has several outputs or positions, its
value is the mean over them. ``e`` is the data's ``exposure``, or 1 if there is none.
"""

from jaxtrain.losses.classification import binary_cross_entropy, cross_entropy, dice
from jaxtrain.losses.deviances import bernoulli, gamma, poisson, tweedie
from jaxtrain.losses.regression import huber, reconstruction, squared_error
from jaxtrain.losses.softening import softened

__all__ = [
    "bernoulli",
    "binary_cross_entropy",
    "cross_entropy",
    "dice",
    "gamma",
    "huber",
    "poisson",
    "reconstruction",
    "softened",
    "squared_error",
    "tweedie",
]
