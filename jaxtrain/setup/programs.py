"""A trainer on its devices, and the compiled functions that the driver makes of it."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, Self

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.immutable import cached
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree, as_arrays, is_large, merged
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages, TrainerFields
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.data.draw import Draw, Drawer
from jaxtrain.devices.placement import Devices, Layouts, Placement
from jaxtrain.devices.runtime import Runtime
from jaxtrain.setup.first_state import StateInputs, first_state
from jaxtrain.setup.term_checks import TermChecks, model_output

Function = Callable[..., Any]
Name = tuple[Function, *tuple[Hashable, ...]]  # a function, and all else that fixes its program


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    trainer: TrainerFields
    placement: Placement
    _kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _copies: MutableMapping[Hashable, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary, init=False, repr=False
    )

    @staticmethod
    def of(trainer: TrainerFields, placement: Placement) -> "Programs":
        """Return the trainer's programs, which are cached so that a second fit compiles nothing."""
        return cached(trainer, placement, lambda own: Programs(own, placement))

    @functools.cached_property
    def stages(self) -> Stages:
        stages = Stages.of(self.trainer, self.placement.rows)
        model = self.placement.with_mesh_apply(stages.loss.model)
        return dataclasses.replace(stages, loss=dataclasses.replace(stages.loss, model=model))

    @property
    def scorers(self) -> Scorers:
        return self.stages.loss.scorers

    @functools.cached_property
    def unaugmented(self) -> Self:
        if self.trainer.augment is None:
            return self
        return dataclasses.replace(self, trainer=dataclasses.replace(self.trainer, augment=None))

    def placed(self, own: PyTree) -> PyTree:
        """Put the trainer's own arrays on its devices. Those that are still there stay shared."""
        return self.placement.state(own, copies=self._copies)

    def compiled(self, fn: Function, /, **static: Hashable) -> Any:
        """``jit(partial(fn, stages, **static))``."""
        name = fn, frozenset(static.items())
        return self._program(name, lambda own: functools.partial(fn, own.stages, **static))

    def stepping(self, runner: Function, /, donate: bool = False, **static: Hashable) -> Any:
        """``jit(partial(runner, programs, **static))``. It calls a step by ``compiled``."""
        name = runner, donate, frozenset(static.items())
        return self._program(name, lambda own: functools.partial(runner, own, **static), donate)

    def checks(self, model: Model, train: bool) -> TermChecks:
        def prepare(rows: Batch) -> Batch:
            return jax.device_get(self.compiled(_prepared, placement=self.placement)(rows))

        return TermChecks(
            self.scorers,
            model,
            self.compiled(model_output),
            train,
            prepare if self.trainer.prepare else None,
            max(2, self.placement.shares),
        )

    def drawer(self, model: Model) -> Drawer:
        return Drawer(model, self.compiled(_drawn_once, placement=self.placement))

    def cached_digests(
        self, name: Hashable, compute: Callable[[], dict[str, str]]
    ) -> Callable[[], dict[str, str]]:
        """Call ``compute`` now, once for this trainer. Return a function that gives its result."""
        if name not in self._kept:
            self._kept[name] = compute()
        return self._kept[name].copy

    def first_state(
        self, inputs: StateInputs, train: bool, batch_size: int | None = None
    ) -> TrainState:
        placement = self.placement
        model, frozen = placement.state(inputs.model), self.placed(inputs.frozen)
        inputs = StateInputs(model, frozen, *placement.arguments(inputs[2:]))
        static = {"layouts": placement.layouts(model), "train": train, "batch_size": batch_size}
        build = self.compiled(_first_state, placement=placement, **static)
        return _with_given(build(inputs), inputs, _shared)

    def _program(
        self, name: Name, make: Callable[["Programs"], Function], donate: bool = False
    ) -> Any:
        """With ``donate``, the program takes over the memory of its first argument."""
        if name not in self._kept:
            self._kept[name] = jax.jit(make(self), donate_argnums=(0,) * donate)
        return self._kept[name]


def runtime_of(
    trainer: TrainerFields,
    state: TrainState | None = None,
    devices: Devices = None,
    shard_params: bool = False,
) -> Runtime:
    """Return a run's devices: by default the mesh that the state, model or a teacher is on."""
    frozen = Scorers(trainer.objective, trainer.metrics).frozen
    return Runtime.of(devices, (state, trainer.model, frozen), shard_params)


def _prepared(stages: Stages, rows: Batch, placement: Placement) -> Batch:
    return placement.replicated(stages.prepared(rows, jax.random.key(0), sources=()))


def _drawn_once(
    stages: Stages, draw: Draw, key: jax.Array, model: Model | None, placement: Placement
) -> Batch:
    return placement.replicated(as_arrays(draw(key, model)))


def _first_state(
    stages: Stages, inputs: StateInputs, placement: Placement, layouts: Layouts, **static: Any
) -> TrainState:
    """Build and shard a state in one program, so that no device ever holds all of it."""

    def without_given(own: PyTree, given: PyTree) -> PyTree:
        """Leave out given arrays, which a program would copy and perhaps lay out anew."""
        return jax.tree.map(lambda a: None if placement.split or is_large(a) else a, own)

    state = _with_given(first_state(stages, inputs, **static), inputs, without_given)
    shard, specs = placement.shard_like_params, inputs.model.rules.optimizer_specs
    moments = shard(state.opt_state, layouts, specs)
    return shard(state.replace(opt_state=None), layouts).replace(opt_state=moments)


def _with_given(state: TrainState, inputs: StateInputs, fn: Function) -> TrainState:
    """Apply ``fn(own, given)`` to the parts that are taken over as they were given."""
    model, average = inputs.model, state.average
    return state.replace(
        frozen=fn(state.frozen, model.frozen),
        model_state=fn(state.model_state, model.state),
        average=average and average._replace(model_state=fn(average.model_state, model.state)),
        terms={
            n: t._replace(frozen=fn(t.frozen, inputs.frozen[n])) for n, t in state.terms.items()
        },
    )


def _shared(own: PyTree, given: PyTree) -> PyTree:
    return as_arrays(merged(own, given))
