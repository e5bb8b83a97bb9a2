"""Regularizers. They use nothing that your own terms cannot.

``groups`` is the number of distinct labels in ``batch["group"]``. ``features`` is the name of one
of the model's features, or a function ``ctx -> [rows, ...]``.
"""

from jaxtrain.penalties.alignment import coral, dann, mmd
from jaxtrain.penalties.groups import membership
from jaxtrain.penalties.inputs import adversarial, group_mixup, input_gradient
from jaxtrain.penalties.invariance import fishr, irm, vrex
from jaxtrain.penalties.outputs import activation, distillation, spectral_decoupling
from jaxtrain.penalties.parameters import l1, l2
from jaxtrain.penalties.robustness import group_dro, mldg

__all__ = [
    "activation",
    "adversarial",
    "coral",
    "dann",
    "distillation",
    "fishr",
    "group_dro",
    "group_mixup",
    "input_gradient",
    "irm",
    "l1",
    "l2",
    "membership",
    "mldg",
    "mmd",
    "spectral_decoupling",
    "vrex",
]
