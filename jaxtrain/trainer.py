"""The trainer: everything that happens within a step, and nothing that happens between."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_choice, check_count, check_name
from jaxtrain.core.batch.convert import as_mapping
from jaxtrain.core.batch.frames import matching_columns
from jaxtrain.core.batch.rows import Batch, split_sources
from jaxtrain.core.immutable import FrozenDict
from jaxtrain.core.keys import as_key, key_of_values
from jaxtrain.core.model import Model, Preprocess, Statistics
from jaxtrain.core.pytrees import PyTree, Scalar, named_leaves
from jaxtrain.core.state import StepInfo, TrainState
from jaxtrain.core.step.batch import Augment, BlendingAugment, device_batch
from jaxtrain.core.step.combine import Combine, check_combiner
from jaxtrain.core.step.optax_adapter.adapter import as_solver
from jaxtrain.core.step.reduce import Reduction
from jaxtrain.core.step.solver import Solver
from jaxtrain.core.step.stages import Stages, TrainerFields
from jaxtrain.core.terms.controller import Schedule
from jaxtrain.core.terms.objective import Objective
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import Metric, Scorer, TermFn, as_metric
from jaxtrain.devices.runtime import Runtime
from jaxtrain.setup.datasets import SetupOptions, open_data
from jaxtrain.setup.programs import Programs, runtime_of
from jaxtrain.setup.start import build_state

MAX_PARTS = 1024


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Trainer(TrainerFields):
    """A model, an objective and an optimizer, which together define one training step.

    Give it to ``jt.fit``, or write your own loop. ``train_step`` and ``eval_step`` are pure
    functions, so they work under ``jax.jit``, ``jax.lax.scan`` and ``jax.vmap``.

    Args:
        model: A ``jt.Model``, as made by ``jt.from_function``, ``jt.from_nnx`` or another wrapper.
        objective: The ``jt.Objective`` to minimise.
        optimizer: An optax optimizer. Its ``update`` also receives whichever of the keyword
            arguments ``value``, ``grad``, ``value_fn``, ``obj_fn`` and ``grad_fn`` it accepts.
        metrics: A dict from names to metrics. Each is one of ``jt.metrics``, a ``jt.Metric``, or a
            function of a ``jt.Context`` that returns one value for each row.
        preprocess: A ``jt.Preprocess``, such as ``jt.preprocess.normalize()``, or a function from a
            batch to a batch. It is applied in training, evaluation and prediction, and becomes part
            of the trained model.
        augment: A function ``augment(key, batch)`` that returns a new batch. It is applied only in
            training, before ``preprocess``.
        accumulate: The number of parts, up to 1,024, into which each batch is split to save memory.
            Their gradients are accumulated into one update.
        average: One of ``jt.averages``, to keep a running average of the parameters. Evaluation and
            ``model_at`` then use the average.
        precision: With ``"bfloat16"``, the model computes in that type during training. The stored
            parameters, the terms and evaluation keep their usual precision.
        on_nonfinite: What ``jt.fit`` does when a step's loss or gradient is NaN or infinite.
            ``"raise"`` raises a ``jt.NonFiniteError``, and ``"skip"`` skips the update.
        max_skips: With ``"skip"``, the number of consecutive non-finite steps at which the error is
            raised after all.
        combine: A rule that merges the terms' gradients instead of summing them. It is one of
            ``jt.combiners``, or a function ``combine(gradients)`` or ``combine(gradients, key)``
            that receives a dict of each term's gradient, multiplied by its weight.
        prepare: A function ``prepare(key, batch)`` that returns the batch that the model and the
            terms see, such as noisy inputs with their times. It is applied after ``augment`` and
            before ``preprocess``, also in evaluation, where each batch has a fixed key. The data
            then needs no ``x``. The trained model takes prepared inputs.

    >>> trainer = jt.Trainer(model, objective, optax.adam(1e-3))
    >>> state = trainer.init(jax.random.key(0), data)
    >>> state, info = jax.jit(trainer.train_step)(state, data)
    >>> int(state.step)
    1
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        optimizer: optax.GradientTransformation | Solver,
        *,
        metrics: Mapping[str, Scorer | TermFn] | None = None,
        preprocess: Preprocess | Callable[[Batch], Batch] | None = None,
        augment: Augment | None = None,
        accumulate: int = 1,
        average: Schedule | None = None,
        precision: jax.typing.DTypeLike | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        max_skips: int = 10,
        combine: Combine | None = None,
        prepare: Augment | None = None,
    ) -> None:
        _check_pieces(model, objective, optimizer)
        as_solver(optimizer).check(objective, model.params)
        _check_accumulate(accumulate, objective)
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        check_count("max_skips", max_skips)
        if combine is not None:
            check_combiner(combine, objective)
        for name, fn, example in (
            ("augment", augment, "jt.augment.chain(jt.augment.flip(), jt.augment.shift(4))"),
            ("prepare", prepare, "lambda key, batch: {**batch, 'x': ...}"),
            ("average", average, "jt.averages.exponential(0.999)"),
        ):
            if fn is not None and not callable(fn):
                raise TypeError(f"{name} must be a function, such as {example}; got {fn!r}.")
        vars(self).update(
            model=model,
            objective=objective,
            optimizer=optimizer,
            metrics=_as_metrics(metrics, objective),
            preprocess=as_preprocess(preprocess, model),
            augment=augment,
            accumulate=int(accumulate),
            average=average,
            precision=_as_precision(precision),
            on_nonfinite=on_nonfinite,
            max_skips=int(max_skips),
            combine=combine,
            prepare=prepare,
        )
        _check_views(Scorers(self.objective, self.metrics), augment)

    def init(
        self,
        key: jax.Array,
        data: Any,
        *,
        mean_weight: Scalar | None = None,
        batch_size: int | None = None,
    ) -> TrainState:
        """Check the data, and return the initial state for a training loop of your own.

        Args:
            key: The random key from which all randomness in training is derived.
            data: The training data or a first batch, as a dict of arrays or as ``(x, y)``. It is
                used to fit the preprocessing and to initialise the terms and controllers. Put the
                rows of each source under that source's name. Traced values are not checked.
            mean_weight: The mean row weight of the training data. The default is the mean over
                ``data``, so give it if ``data`` is only a first batch.
            batch_size: The batch size that you will train with. Give it if a controller sets the mu
                of a term whose value depends on the batch size, as those of group penalties do.
        """
        runtime = runtime_of(self)
        runtime = runtime if runtime.placement.split else Runtime()
        programs, data = Programs.of(self, runtime.placement), as_mapping(data)
        train, sources = split_sources(data, programs.scorers.sources)
        options = SetupOptions(
            key=key, batch_size=batch_size, sources=sources, mean_weight=mean_weight
        )
        with runtime.placement.active(), contextlib.ExitStack() as stack:
            datasets = open_data(programs, train, options, runtime, stack)
            state, _, drawn, _ = build_state(programs, datasets, options)
            batch = datasets.example | {name: each.checked_rows() for name, each in drawn.items()}
            programs.compiled(Stages.preview).eval_shape(state, batch)  # to find a faulty term now
        return runtime.placement.returned(state, runtime.placement.home)

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, StepInfo]:
        """Take one step from ``state`` on ``batch``, and return the new state and a ``StepInfo``.

        If the step is not finite or a term vetoes it, only the step count and any schedules for mu
        advance.
        """
        matching_columns(batch, state.columns)
        return Stages.of(self).train(state, batch, allows_grad=True)[:2]

    def eval_step(self, state: TrainState, batch: Any, key: jax.Array | None = None) -> StepInfo:
        """Evaluate ``model_at(state)`` on ``batch``, and return a ``jt.StepInfo``.

        The model is in evaluation mode, and each term is a weighted mean over the rows. Any
        random draws use ``key``. By default it derives from the batch's values, so that different
        batches get different draws and the same batch always gets the same.
        """
        matching_columns(batch, state.columns)
        stages = Stages.of(self)
        batch = device_batch(stages.loss.model, stages.loss.scorers.sources, batch)
        key = key_of_values(batch.get("x", batch)) if key is None else as_key(key)
        return stages.evaluate(self.model_at(state), state, batch, key)

    def loss(self, params: PyTree, state: TrainState, batch: Any) -> tuple[jax.Array, StepInfo]:
        """Return ``(loss, info)`` for a training step from ``state`` on ``batch``, at ``params``.

        Nothing is updated. To differentiate it, use ``jax.grad(trainer.loss, has_aux=True)``.
        """
        matching_columns(batch, state.columns)
        info = Stages.of(self).preview(state.replace(params=params), batch)
        return info.loss, info

    def model_at(self, state: TrainState) -> Model:
        """Return the ``jt.Model`` to evaluate or deploy at the training state ``state``.

        Its parameters are the running average if the state has one, and otherwise ``state.params``.
        The exceptions are schedule-free optimizers and SAM in transparent mode, which take their
        gradients at one point and should be evaluated at another.
        """
        return Stages.of(self).model_at(state)

    def summarize(self, sums: Mapping[str, PyTree], weight: Any) -> dict[str, Any]:
        """Return the mean loss, terms and metrics over several batches, as a dict by name.

        Args:
            sums: The total of ``info.sums`` over the batches, added leaf by leaf.
            weight: The total of ``info.weight`` over the same batches.
        """
        return Reduction(Scorers(self.objective, self.metrics)).summarize(sums, weight)

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the given arguments, such as ``optimizer``, are replaced."""
        return dataclasses.replace(self, **changes)


def as_trainer(trainer: Any) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Pass a jt.Trainer as the first argument, not a {type(trainer).__name__}.")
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
        if parts > 1 and (term.update or (term.couples_rows and not term.view.source)):
            raise ValueError(
                f"The term {name!r} needs the whole batch at once, so accumulate={parts} would "
                f"change its value. Use accumulate=1, with a smaller batch if memory is short."
            )


def _check_views(scorers: Scorers, augment: Any) -> None:
    for name, scorer in scorers.all.items():
        view = scorer.view
        is_blended = isinstance(augment, BlendingAugment) and not view.source
        if is_blended and view.is_masked:
            raise ValueError(
                f"mixup would blend labels that {name!r} leaves out into those that it keeps. "
                f"Leave out mixup, or drop those rows instead of masking them."
            )
        if is_blended and scorer.groups and name in scorers.objective.terms and not view.across:
            raise ValueError(
                f"mixup would blend rows of different groups, which {name!r} must tell apart. "
                f"Leave out mixup, or give that term rows of its own with on=."
            )
        if name in scorers.pass_metrics and (view.source or view.across):
            raise ValueError(
                f"The metric {name!r} needs all rows of a data set at once, so it cannot be "
                f"computed on a source. Pass those rows as a validation set instead: "
                f"valid={{'valid': ..., 'other': rows}}."
            )


def _as_metrics(metrics: Any, objective: Objective) -> Mapping[str, Metric]:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping):
        raise TypeError("metrics must be a dict, such as {'accuracy': jt.metrics.accuracy()}.")
    for name in metrics:
        check_name("metric", name, ["loss", *objective.terms])
    return FrozenDict({name: as_metric(name, fn) for name, fn in metrics.items()})


@dataclasses.dataclass(frozen=True)
class Unfitted:
    """A plain ``batch -> batch`` function as a ``Preprocess.apply``; equal if the function is."""

    fn: Callable[[Batch], Batch]

    @staticmethod
    def init(data: Any) -> Statistics:
        return {}

    def __call__(self, statistics: Statistics, batch: Batch) -> Batch:
        return self.fn(batch)


def as_preprocess(preprocess: Any, model: Model) -> Preprocess | None:
    if preprocess is None:
        return None
    if callable(preprocess):
        preprocess = Preprocess(Unfitted.init, Unfitted(preprocess), Unfitted.init)
    if not isinstance(preprocess, Preprocess):
        raise TypeError("preprocess must be jt.preprocess.normalize() or a function of a batch.")
    if model.preprocess_fn not in (None, preprocess.apply):
        raise ValueError(
            "This model already carries the preprocessing it was trained with. Leave preprocess= "
            "out, or replace the preprocessing by wrapping model.unwrap(drop_preprocess=True) as a "
            "new model."
        )
    return preprocess


def _as_precision(precision: Any) -> str | None:
    if precision is None:
        return None
    name = precision if isinstance(precision, str) else jnp.dtype(precision).name
    check_choice("precision", name, ("bfloat16", "float32"))
    return name
