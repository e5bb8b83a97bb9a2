"""Regularizers. They use nothing that your own terms cannot."""

from jaxtrain.penalties.invariance import irm
from jaxtrain.penalties.outputs import spectral_decoupling
from jaxtrain.penalties.parameters import l1, l2

__all__ = ["irm", "l1", "l2", "spectral_decoupling"]
