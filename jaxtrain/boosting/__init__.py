"""Gradient-boosted trees as a network's first layer. It needs the ``boosting`` extra."""

from jaxtrain.boosting.model import BoostedModel
from jaxtrain.boosting.runs import fit, load
from jaxtrain.boosting.trees import Trees

__all__ = ["BoostedModel", "Trees", "fit", "load"]
