"""The trainer: everything that happens within a step, and nothing that happens between."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core import start, step
from jaxtrain.core.arguments import check_choice, check_count, check_name, check_number
from jaxtrain.core.batch import Batch
from jaxtrain.core.columns import matching_columns
from jaxtrain.core.controller import Schedule
from jaxtrain.core.keys import as_key
from jaxtrain.core.model import Model, Preprocess, PreprocessFn, Statistics
from jaxtrain.core.objective import Objective
from jaxtrain.core.placement import Placement
from jaxtrain.core.programs import Programs
from jaxtrain.core.state import StepInfo, TrainState
from jaxtrain.core.term import Metric, Term, TermFn, as_metric
from jaxtrain.core.trees import PyTree, Scalar, cast_like, named_leaves

MAX_PARTS = 1024


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Trainer:
    """A model, an objective and an optimizer, as pure functions that ``jit``, ``scan``, ``vmap``.

    Args:
        model: From ``jt.from_function``, ``from_nnx``, or one of their siblings.
        objective: The loss.
        optimizer: Any optax transformation. It is passed ``value``, ``grad`` and ``value_fn``.
        metrics: Names for functions ``ctx -> [rows]`` or for ``jt.metrics``.
        preprocess: From ``jt.preprocess``, or a function ``batch -> batch``. It is always
            applied, and stays with the trained model.
        augment: ``augment(key, batch) -> batch``, in training only, before ``preprocess``.
        accumulate: Split each batch into this many parts for one update.
        average: From ``jt.averages``. Evaluation and ``model_at`` then use the average.
        precision: ``"bfloat16"`` for the model's training passes; all else stays as it is.
        on_nonfinite: Whether ``fit`` raises at a non-finite step or skips it.
        max_skips: When skipping, raise all the same at this many non-finite steps in a row.

    >>> trainer = jt.Trainer(model, objective, optax.adam(1e-3))
    >>> state = trainer.init(jax.random.key(0), data)
    >>> state, info = jax.jit(trainer.train_step)(state, data)
    >>> int(state.step)
    1
    """

    model: Model
    objective: Objective
    optimizer: optax.GradientTransformation
    metrics: Mapping[str, Metric]
    preprocess: Preprocess | None
    augment: Callable[[jax.Array, Batch], Batch] | None
    accumulate: int
    average: Schedule | None
    precision: str | None
    on_nonfinite: str
    max_skips: int
    # No arguments, so no fields: the driver sets these through ``variant``.
    placement: ClassVar[Placement]
    programs: ClassVar[Programs]
    changes: ClassVar[dict[str, Any]]

    def __init__(
        self,
        model: Model,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        *,
        metrics: Mapping[str, Metric | Term | TermFn] | None = None,
        preprocess: Preprocess | Callable[[Batch], Batch] | None = None,
        augment: Callable[[jax.Array, Batch], Batch] | None = None,
        accumulate: int = 1,
        average: Schedule | None = None,
        precision: jax.typing.DTypeLike | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        max_skips: int = 10,
    ) -> None:
        _check_pieces(model, objective, optimizer)
        _check_accumulate(accumulate, objective)
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        check_count("max_skips", max_skips)
        for name, fn, example in (
            ("augment", augment, "jt.augment.chain(jt.augment.flip(), jt.augment.shift(4))"),
            ("average", average, "jt.averages.exponential(0.999)"),
        ):
            if fn is not None and not callable(fn):
                raise TypeError(f"{name} must be a function, such as {example}; got {fn!r}.")
        vars(self).update(
            model=model,
            objective=objective,
            optimizer=optimizer,
            metrics=_as_metrics(metrics, objective),
            preprocess=_as_preprocess(preprocess, model),
            augment=augment,
            accumulate=int(accumulate),
            average=average,
            precision=_as_precision(precision),
            on_nonfinite=on_nonfinite,
            max_skips=int(max_skips),
            placement=Placement(),
            programs=Programs(),
            changes={},
        )

    def init(
        self,
        key: jax.Array,
        data: Any,
        *,
        mean_weight: Scalar | None = None,
        batch_size: int | None = None,
    ) -> TrainState:
        """Check ``data`` (unless it is traced), measure what needs measuring, and make a state.

        ``mean_weight`` overrides the data's own, for when ``data`` is only a first batch. Give
        ``batch_size`` if a controller steers a term that depends on it, as group penalties do.
        """
        if mean_weight is not None:
            check_number("mean_weight", mean_weight, least=1e-30)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        state = start.start(self, as_key(key), data, mean_weight, batch_size=batch_size)
        return state.replace(columns=matching_columns(data, self.model.columns))

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, StepInfo]:
        """One update. A non-finite or vetoed step advances only the step count and schedules."""
        return step.train_step(self, state, batch)

    def eval_step(self, state: TrainState, batch: Any) -> StepInfo:
        """Measure ``model_at(state)`` on a batch in evaluation mode; terms are weighted means."""
        return step.eval_step(self, self.model_at(state), state, batch)

    def loss(self, params: PyTree, state: TrainState, batch: Any) -> tuple[jax.Array, StepInfo]:
        """The next step's loss at ``params``, in the form ``jax.grad(has_aux=True)`` takes."""
        batch, key = step.training_batch(self, state, batch)
        totals = step.totals_at(self, state, batch, key, params)
        return totals.loss, step.report(self, state, totals, jnp.isfinite(totals.loss))

    def model_at(self, state: TrainState) -> Model:
        """The model that ``state`` holds: the average, if the trainer keeps one."""
        model = step.live_model(self, state)
        if state.average is None:
            return model
        return model.replace(
            params=cast_like(state.average.params, state.params), state=state.average.model_state
        )

    def summarize(self, sums: Mapping[str, PyTree], weight: Any) -> dict[str, Any]:
        """Turn added-up ``info.sums`` and ``info.weight`` into the loss, terms and metrics."""
        names = ["loss", *self.objective.terms, *self.step_metrics]
        means = {name: jax.tree.map(lambda total: total / weight, sums[name]) for name in names}
        for name, metric in self.step_metrics.items():
            if metric.finish:
                means[name] = metric.finish(means[name])
        return means

    def replace(self, **changes: Any) -> Self:
        """A trainer that differs in some arguments."""
        return dataclasses.replace(self, **changes)

    @property
    def preprocess_fn(self) -> PreprocessFn | None:
        """This trainer's preprocessing, or else what its model carries."""
        return self.preprocess.apply if self.preprocess else self.model.preprocess_fn

    @property
    def step_metrics(self) -> dict[str, Metric]:
        """The metrics that a step reports: all but those with ``over_pass``."""
        return {name: metric for name, metric in self.metrics.items() if not metric.over_pass}

    @property
    def unaugmented(self) -> Self:
        """This trainer without ``augment``."""
        return self.variant(augment=None)

    def variant(self, **changes: Any) -> Self:
        """For the driver: a copy with other attributes, which shares this trainer's programs."""
        other = copy.copy(self)
        changes = {name: new for name, new in changes.items() if new != getattr(self, name)}
        vars(other).update(changes, changes=self.changes | changes)
        other.changes.pop("programs", None)
        return other

    def compiled(self, fn: Callable[..., Any], /, **static: Any) -> Any:
        """``jit(partial(fn, self, **static))``, kept for as long as this trainer lives."""
        return self.programs.get(self, fn, static)


def as_trainer(trainer: Any) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Pass a jt.Trainer first, not a {type(trainer).__name__}.")
    return trainer


def _check_pieces(model: Any, objective: Any, optimizer: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"model is a {type(model).__name__}. Wrap it with jt.from_function, jt.from_nnx, "
            f"jt.from_linen, jt.from_equinox or jt.from_keras."
        )
    if not isinstance(objective, Objective):
        raise TypeError(f"objective is a {type(objective).__name__}. Pass jt.Objective(loss).")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be from optax, as in optax.adam(1e-3); got {optimizer!r}.")
    for path, leaf in named_leaves(model.params).items():
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise TypeError(
                f"The parameter {path!r} is {jnp.result_type(leaf)}, which has no gradient. Make "
                f"it a float, or move it out of the parameters."
            )


def _check_accumulate(parts: int, objective: Objective) -> None:
    check_count("accumulate", parts, most=MAX_PARTS)
    for name, term in objective.terms.items():
        if parts > 1 and (term.update or (term.couples_rows and name not in objective.on)):
            raise ValueError(
                f"The term {name!r} needs the whole batch at once, so accumulate={parts} would "
                f"change its value. Use accumulate=1, with a smaller batch if memory is short."
            )


def _as_metrics(metrics: Any, objective: Objective) -> Mapping[str, Metric]:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping):
        raise TypeError("metrics must be a dict, such as {'accuracy': jt.metrics.accuracy()}.")
    for name in metrics:
        check_name("metric", name, ["loss", *objective.terms])
    return MappingProxyType({name: as_metric(name, fn) for name, fn in metrics.items()})


@dataclasses.dataclass(frozen=True)
class _Unfitted:
    """A plain ``batch -> batch`` function as a ``Preprocess.apply``; equal if the function is."""

    fn: Callable[[Batch], Batch]

    def __call__(self, statistics: Statistics, batch: Batch) -> Batch:
        return self.fn(batch)


def _as_preprocess(preprocess: Any, model: Model) -> Preprocess | None:
    if preprocess is None:
        return None
    if callable(preprocess):
        preprocess = Preprocess(lambda data: {}, _Unfitted(preprocess))
    if not isinstance(preprocess, Preprocess):
        raise TypeError("preprocess must be jt.preprocess.normalize() or a function of a batch.")
    if model.preprocess_fn not in (None, preprocess.apply):
        raise ValueError(
            "This model already carries the preprocessing it was trained with. Leave preprocess= "
            "out, or wrap model.unwrap() afresh to replace it."
        )
    return preprocess


def _as_precision(precision: Any) -> str | None:
    if precision is None:
        return None
    name = precision if isinstance(precision, str) else jnp.dtype(precision).name
    check_choice("precision", name, ("bfloat16", "float32"))
    return name
