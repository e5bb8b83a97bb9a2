"""One compilation for all members that differ only in their seed and their traced values.

A member's trainer holds its values as constants, so its programs would be its own. Instead, each
program takes the key and the values as arguments and calls ``build`` while it is being traced. The
compiler drops the initialisation, which nothing uses.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxtrain.core.batch.frames import Columns
from jaxtrain.core.model import STATIC, Model
from jaxtrain.core.pytrees import PyTree, checksum, is_large
from jaxtrain.core.step.stages import TrainerFields, model_of
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.setup.programs import Function, Name, Programs
from jaxtrain.study.lockstep import Lockstep, vectorised
from jaxtrain.study.points import Point
from jaxtrain.trainer import Trainer

MODEL_ARRAYS = ("params", "state", "statistics", "frozen")

_BUILDING = threading.RLock()  # a user's build need not be safe in threads


class Family:
    def __init__(
        self, build: Callable[..., Trainer], static: Point, bases: dict[Hashable, Any]
    ) -> None:
        """``bases`` is one dict for all families of a study."""
        self._bases = bases
        self._build, self._programs = functools.partial(build, **static), dict[Hashable, Any]()
        # JAX keeps programs by function, so a new partial lets them be freed with the family.
        self.together = jax.jit(functools.partial(vectorised), static_argnums=(0, 1))

    def built(self, key: jax.Array, values: Point) -> Trainer:
        with _BUILDING:
            trainer = self._build(key, **values)
        if not isinstance(trainer, Trainer):
            raise TypeError(f"build must return a jt.Trainer, not {type(trainer).__name__}.")
        return trainer

    def member(self, key: jax.Array, values: Point) -> Trainer:
        """Build a member's trainer, which shares equal large frozen arrays with earlier members."""

        def shared(array: Any) -> Any:
            if not (isinstance(array, jax.Array) and is_large(array)):
                return array
            return self._bases.setdefault((array.shape, array.dtype, checksum(array)), array)

        with _BUILDING:  # so that only one build at a time holds a copy
            trainer = self.built(key, values)
            model = trainer.model
            frozen, state = jax.tree.map(shared, (model.frozen, model.state))
            return trainer.replace(model=model.replace(frozen=frozen, state=state))

    def program(
        self, like: Programs, name: Name, make: Callable[[Programs], Function], donate: bool
    ) -> Any:
        placement, augments = like.placement, like.trainer.augment is not None
        name = *name, placement, augments
        if name in self._programs:
            return self._programs[name]
        layout = _layout(like.trainer)

        def member_program(inputs: tuple[jax.Array, Point], *arguments: PyTree) -> PyTree:
            with _BUILDING:
                try:
                    own = self.built(*inputs)
                    if _layout(own) != layout:
                        raise ValueError(
                            "The model's parameters change structure from one call of build to "
                            "the next. A value from over= that an Equinox module stores belongs in "
                            "static=, and a function that it stores is defined outside build."
                        )
                    programs = Programs(own, placement)
                    fn = make(programs if augments else programs.unaugmented)
                    return _hollowed(fn(*_filled(arguments, own)), own)
                except (TypeError, IndexError) as error:
                    error.add_note(
                        "build is also called with a traced key, and over= values as traced "
                        "floats. Draw with jax.random, and move what must be a Python number to "
                        "static=."
                    )
                    raise

        member_program.__name__ = name[0].__name__
        return self._programs.setdefault(
            name, jax.jit(member_program, donate_argnums=(1,) * donate)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class MemberPrograms(Programs):
    """One member's view of its family's programs."""

    family: Family
    inputs: tuple[jax.Array, Point]
    lockstep: Lockstep | None

    def stepping(self, runner: Function, /, donate: bool = False, **static: Hashable) -> Any:
        bound = super().stepping(runner, donate, **static)
        return dataclasses.replace(bound, lockstep=self.lockstep)

    def evaluated(
        self, name: Hashable, compute: Callable[[], dict[str, str]]
    ) -> Callable[[], dict[str, str]]:
        """Put it off until the result is needed, so that no member traces anything of its own."""
        return functools.cache(compute)

    def _program(
        self, name: Name, make: Callable[[Programs], Function], donate: bool = False
    ) -> Any:
        program = self.family.program(self, name, make, donate)
        return _Bound(self.trainer, program, self.placement.arguments(self.inputs), None)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A family's program as one member's, with the methods of a jitted function that are used."""

    trainer: TrainerFields
    program: Any
    inputs: PyTree
    lockstep: Lockstep | None

    def __call__(self, *arguments: PyTree) -> PyTree:
        arguments = self.inputs, *_hollowed(arguments, self.trainer)
        lockstep = self.lockstep
        result = lockstep.call(self.program, arguments) if lockstep else self.program(*arguments)
        return _filled(result, self.trainer)

    def trace(self, *arguments: PyTree) -> Any:
        return self.program.trace(self.inputs, *_hollowed(arguments, self.trainer))

    def eval_shape(self, *arguments: PyTree) -> PyTree:
        return self.program.eval_shape(self.inputs, *_hollowed(arguments, self.trainer))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Hollow:
    """A model without its functions, which are new in each build and may hold a traced value."""

    arrays: dict[str, PyTree]
    which: int = dataclasses.field(metadata=STATIC)
    columns: Columns = dataclasses.field(metadata=STATIC)
    row_keys: tuple[str, ...] = dataclasses.field(metadata=STATIC)


def _models(trainer: TrainerFields) -> list[Model]:
    """The trainer's own, and any that its terms keep frozen."""
    frozen = list(Scorers(trainer.objective, trainer.metrics).frozen.values())
    leaves = jax.tree.leaves(frozen, is_leaf=_is_model)
    return [model_of(trainer), *filter(_is_model, leaves)]


def _layout(trainer: TrainerFields) -> Any:
    return jax.tree.structure([(model.params, model.state) for model in _models(trainer)])


def _is_model(node: Any) -> bool:
    return isinstance(node, Model | _Hollow)


def _hollowed(tree: PyTree, trainer: TrainerFields) -> PyTree:
    def hollow(node: Any) -> Any:
        if not _is_model(node):
            return node
        known = [(model.apply, model.preprocess_fn) for model in _models(trainer)]
        arrays = {name: getattr(node, name) for name in MODEL_ARRAYS}
        return _Hollow(
            arrays, known.index((node.apply, node.preprocess_fn)), node.columns, node.row_keys
        )

    return jax.tree.map(hollow, tree, is_leaf=_is_model)


def _filled(tree: PyTree, trainer: TrainerFields) -> PyTree:
    def fill(node: Any) -> Any:
        if not _is_model(node):
            return node
        return _models(trainer)[node.which].replace(
            columns=node.columns, row_keys=node.row_keys, **node.arrays
        )

    return jax.tree.map(fill, tree, is_leaf=_is_model)
