"""Penalties on what the model computes for each row."""

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_choice, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.shared import Teacher
from jaxtrain.core.terms.term import Term
from jaxtrain.losses import labels
from jaxtrain.penalties.features import FeaturesFn, reader


class _Default(float):
    """A number that the caller did not give."""


_TEMPERATURE = _Default(2)


@factory
def spectral_decoupling() -> Term:
    """Spectral decoupling, which keeps the logits small.

        mean over the row's logits of logit^2

    Reference: Pezeshki et al. (2020), arXiv:2011.09468.

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), mu=0.1)
    """
    return Term(lambda ctx: labels.row_mean(ctx, labels.single(ctx.output) ** 2))


@factory
def activation(features: str | FeaturesFn, power: int = 2) -> Term:
    """A penalty on the size of a row's ``features``. ``power=1`` encourages sparse features.

        mean over the row's features of |f|^power,  where power is 1 or 2

    Reference: Merity, McCann and Socher (2017), arXiv:1708.01009.

    >>> objective = objective.add("sparse", jt.penalties.activation("hidden", power=1), mu=0.01)
    """
    read = reader(features)
    check_choice("power", power, (1, 2))

    def value(ctx: Context) -> jax.Array:
        f = read(ctx)
        return (f * (f if power == 2 else jnp.sign(f))).mean(-1)

    return Term(value)


@factory
def distillation(teacher: Model | str, temperature: Scalar | None = _TEMPERATURE) -> Term:
    """Knowledge distillation, which pulls the model's predictions towards those of a teacher.

    With T the temperature, the value is

        T^2 * KL(softmax(teacher's output / T) || softmax(output / T))

    A single logit counts as two classes, and so does each logit under ``binary_cross_entropy``.
    For regression, pass ``temperature=None``, which gives the mean squared difference of the two
    outputs instead. No labels are needed.

    The teacher receives the same ``x``, applies its own preprocessing, and is in evaluation mode.
    Its arrays are kept in the training state. Inside ``jt.head``, the teacher may have either all
    of the model's heads or only the chosen one. In place of a model, ``teacher`` may be the name of
    a ``let`` that holds a teacher's output, such as that of a running average of the student.

    Reference: Hinton, Vinyals and Dean (2015), arXiv:1503.02531.

    >>> objective = objective.add("teacher", jt.penalties.distillation(model))
    """
    if not isinstance(teacher, Model | str):
        raise TypeError(
            f"teacher must be a jt.Model, such as result.model; got {type(teacher).__name__}."
        )
    if temperature is not None:
        check_number("temperature", temperature, least=1e-6)

    def value(ctx: Context) -> jax.Array:
        taught = ctx.head_of(
            ctx.features[teacher] if isinstance(teacher, str) else Teacher(teacher, None, None)(ctx)
        )
        taught, output = labels.single(taught), labels.single(ctx.output)
        if jnp.squeeze(taught).shape != jnp.squeeze(output).shape:
            raise ValueError(
                f"The teacher's output is {taught.shape} and the model's {output.shape}. Give them "
                f"the same number of outputs."
            )
        taught = taught.reshape(output.shape)
        if temperature is None:
            return labels.row_mean(ctx, (output - taught) ** 2)
        is_regression = labels.loss_checks_by(ctx, labels.check_paired, labels.check_counts)
        if is_regression and isinstance(temperature, _Default):
            raise ValueError(
                f"{ctx.scope.name!r} takes the outputs for logits, but their loss is one for "
                f"regression. Pass temperature=None, or a number if they are logits."
            )
        return temperature**2 * labels.divergence(ctx, taught / temperature, output / temperature)

    return Term(value, frozen=None if isinstance(teacher, str) else teacher)
