"""Penalties on what the model computes for each row."""

from jaxtrain import targets
from jaxtrain.core.term import Term


def spectral_decoupling() -> Term:
    """The mean square of a row's logits (Pezeshki et al., 2021).

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), mu=0.1)
    """
    return Term(lambda ctx: targets.row_mean(ctx.output**2))
