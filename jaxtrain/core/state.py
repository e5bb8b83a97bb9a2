"""What a step needs, and what it reports."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_choice, check_number
from jaxtrain.core.batch.frames import Columns
from jaxtrain.core.model import STATIC, Model, Statistics, with_masters
from jaxtrain.core.pytrees import PyTree, cast_like


class TermState(NamedTuple):
    memory: PyTree = None
    params: PyTree = None
    opt_state: PyTree = None
    frozen: PyTree = None


class ControllerState(NamedTuple):
    settings: dict[str, jax.Array]
    memory: PyTree


class AverageState(NamedTuple):
    params: PyTree  # at least float32: in half precision, small moves would be rounded away
    model_state: PyTree
    updates: jax.Array


class Drawn(NamedTuple):
    rows: dict[str, PyTree]
    label: PyTree  # which draw of which sampler it is; a step that needs another draws anew


@dataclasses.dataclass(frozen=True, eq=False)
class Definitions:
    """What made each part of a state. All instances are equal, so that none causes a compilation.

    Attributes:
        digests: A function that gives a digest of each part, by a name such as ``"term/dann"``.
        objects: The optimizer, terms and rules themselves. A copy or a pickle has none.
        batch: The shapes of the batch on which the terms were traced for their digests.
        trainable: The model's ``Rules.trainable``.
        epochs: In a result's state, the class of the training data, and how many epochs the latest
            calls of ``fit`` have begun on data of that class.
    """

    digests: Callable[[], dict[str, str]]
    objects: Mapping[str, object] = dataclasses.field(default_factory=dict)
    batch: PyTree = None
    trainable: str = ""
    epochs: tuple[str, int] = ("", 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definitions)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        digests: Any = functools.partial(dict, self.digests())
        return Definitions, (digests, {}, self.batch, self.trainable, self.epochs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainState:
    """Everything that the next training step needs, as one immutable pytree.

    Attributes:
        step: The number of steps taken so far, including skipped ones.
        key: The run's random key. It never changes, because the key of each random draw is derived
            from it, the step number and a name.
        params: The parameters that the optimizer updates, in float32 where the model's own are in
            half precision. To get the model to evaluate, which can differ from them, call
            ``trainer.model_at(state)``.
        model_state: The arrays that the forward pass updates, such as batch statistics.
        statistics: The statistics that the trainer's ``preprocess`` fitted on the training data.
        opt_state: The optimizer's state.
        rate_scale: A factor that multiplies the optimizer's learning rate. It starts at 1.
        mu: The weight that each term other than the task will have in the next step, by name.
        controllers: The ``settings`` and ``memory`` of each controller, by the name of its term.
        terms: The ``memory``, ``params``, ``opt_state`` and ``frozen`` arrays of each term.
        mean_weight: The mean row weight of the training data, by which a step divides the weighted
            terms so that their scale does not depend on that of the row weights.
        source_mean_weights: The mean row weight of each source, by name.
        average: The averaged ``params`` and ``model_state``, or None if the trainer does not
            average them.
        columns: The column names of the data frames in the training data. They are static metadata,
            and not arrays.
        frozen: The model's frozen parameters, or None.
        drawn: The batches that samplers reuse for several steps, or None. Each is in the ``rows``
            attribute of an entry named ``"train"`` or ``"source/<name>"``.
        schedule_starts: The step at which a term's schedule or rule for mu began, by the term's
            name, if that was in a later call of ``fit(state=)``.
        mask_means: The mean weight of the entries that each term's mask keeps of its training data,
            relative to the mean row weight. A step divides the term by both.
        row_keys: Which of ``"exposure"`` and ``"offset"`` the training data had.
        definitions: How the trainer defined the optimizer, the terms and the rules that own this
            state. ``fit(state=)`` compares them with its own trainer's.

    >>> state = trainer.init(jax.random.key(0), data)
    >>> float(state.replace(mu={"l2": 0.5}).mu["l2"])
    0.5
    """

    step: jax.Array
    key: jax.Array
    params: PyTree
    model_state: PyTree
    statistics: Statistics
    opt_state: PyTree
    rate_scale: jax.Array
    mu: dict[str, jax.Array]
    controllers: dict[str, ControllerState]
    terms: dict[str, TermState]
    mean_weight: jax.Array
    source_mean_weights: dict[str, jax.Array]
    average: AverageState | None
    columns: Columns = dataclasses.field(default=(), metadata=STATIC)
    frozen: PyTree = None
    drawn: dict[str, Drawn] | None = None
    schedule_starts: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    mask_means: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    row_keys: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    definitions: Definitions | None = dataclasses.field(default=None, metadata=STATIC, repr=False)

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the given fields are replaced.

        A dict given as ``mu`` may name only some of the terms, and the others keep their weights.
        New values of ``mu``, ``step``, ``rate_scale`` and ``mean_weight`` are cast to the existing
        types, so they cause no recompilation.
        """
        if "mu" in changes:
            mu = dict(self.mu)
            for name, value in changes["mu"].items():
                check_choice("A name in mu", name, self.mu)
                if self.mu[name].ndim == 0:
                    check_number(f"mu of {name!r}", value)
                mu[name] = jnp.asarray(value, self.mu[name].dtype)
            changes["mu"] = mu
        for name in changes.keys() & {"step", "rate_scale", "mean_weight"}:
            changes[name] = jnp.asarray(changes[name], getattr(self, name).dtype)
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class StepInfo:
    """The values that one step measured, all of them before it updated the parameters.

    Attributes:
        loss: The total loss.
        terms: The value of each term before it is multiplied by its weight, including ``"task"``.
        mu: The weight that each term other than the task had in this step.
        metrics: The value of each metric on this batch. Metrics with ``over_pass`` are left out,
            because they need the whole data set.
        finite: Whether the loss, its gradient and the new model state were all finite.
        applied: Whether the update was made, which requires that the step was finite and that no
            term vetoed it.
        sums: The sums over the batch of the loss, each term and each metric, weighted by the row
            weights. Add up ``sums`` and ``weight`` over batches, and give the totals to
            ``trainer.summarize`` to get the means.
        weight: The sum of the batch's row weights, or its number of rows if it has no weights.

    >>> state, info = trainer.train_step(trainer.init(jax.random.key(0), data), data)
    >>> sorted(info.terms), bool(info.finite)
    (['l2', 'task'], True)
    """

    loss: jax.Array
    terms: dict[str, jax.Array]
    mu: dict[str, jax.Array]
    metrics: dict[str, jax.Array]
    finite: jax.Array
    applied: jax.Array
    sums: dict[str, PyTree]
    weight: jax.Array


def live_model(model: Model, state: TrainState) -> Model:
    """The functions of ``model`` with the arrays that ``state`` is training."""
    return with_masters(model, state.params).replace(
        state=state.model_state,
        statistics=state.statistics,
        columns=state.columns,
        row_keys=state.row_keys,
        frozen=state.frozen,
    )


def own_step(state: TrainState, name: str) -> jax.Array:
    """Return the number of steps since the schedule or rule for a term's weight began."""
    return state.step - state.schedule_starts[name] if name in state.schedule_starts else state.step


def first_average(state: TrainState) -> AverageState:
    return AverageState(state.params, state.model_state, jnp.int32(0))


def averaged_model(model: Model, average: AverageState) -> Model:
    """Return ``model`` with an average in the place of its parameters and state."""
    return model.replace(params=cast_like(average.params, model.params), state=average.model_state)
