"""A model: parameters, state and a pure function, as one immutable pytree."""

import contextlib
import contextvars
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.checks import check_values
from jaxtrain.core.batch.convert import as_array_tree
from jaxtrain.core.batch.frames import (
    Columns,
    check_pandas_alignment,
    matching_columns,
    naming_columns,
)
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.half import with_inputs_in
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.promotion import users_call
from jaxtrain.core.pytrees import (
    PyTree,
    cast_floats,
    conform,
    is_float,
    is_half,
    is_none,
    merged,
    named_leaves,
    path_name,
)

Features: TypeAlias = Mapping[str, PyTree]
Statistics: TypeAlias = dict[str, Any]
ApplyFn: TypeAlias = Callable[
    [PyTree, PyTree, PyTree, jax.Array, bool], tuple[PyTree, PyTree, Features]
]
PreprocessFn: TypeAlias = Callable[[Statistics, Batch], Batch]
Selector: TypeAlias = Callable[[str, jax.Array], bool]


class UnfittedError(ValueError):
    """A model was called before its preprocessing had been fitted."""


@dataclasses.dataclass(frozen=True)
class Preprocess:
    """A transformation of every batch, fitted on the training data and kept with the model.

    Attributes:
        init: A function ``init(data)`` that returns the fitted statistics, as a flat dict of
            arrays.
        apply: A function ``apply(statistics, batch)`` that returns the transformed batch. At
            prediction time, the batch holds only ``x``.
        init_batches: A function like ``init`` that takes an iterator over the training data in
            parts. Without it, a stream's batches are joined in memory for ``init``, up to 2 GiB.
        columns: Pairs of a key of the data and the names of its columns, if ``init`` or ``apply``
            relies on their order. A data frame that has them in another order is refused.

    >>> scale = jt.Preprocess(
    ...     init=lambda data: {"peak": abs(data["x"]).max()},
    ...     apply=lambda statistics, batch: {**batch, "x": batch["x"] / statistics["peak"]},
    ... )
    """

    init: Callable[[Batch], Statistics]
    apply: PreprocessFn
    init_batches: Callable[[Iterator[Batch]], Statistics] | None = None
    columns: Columns = ()


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the model's own library does in training, beside the forward pass.

    Attributes:
        constrain: ``(params, state) -> params``, after each update.
        loss: The feature that is added to the loss, unless a term reads it.
        mask: The feature, if the model gives it, that says which outputs the task should score.
        freezes_statistics: Whether ``apply`` itself holds the batch statistics of frozen layers.
        may_give_probabilities: Whether that library's losses take probabilities, so that its
            models often end in a sigmoid or a softmax.
        optimizer_specs: The paths of parameters whose optimizer state has a layout of its own, each
            with its ``PartitionSpec``.
        trainable: If arrays are known only by their positions, a 1 for each of the library's
            weights that is in ``params``, and a 0 for each that is in ``state``.
        ties: The path of each parameter that is used in several places, with one of its others.
    """

    constrain: Callable[[PyTree, PyTree], PyTree] | None = None
    loss: str | None = None
    mask: str | None = None
    freezes_statistics: bool = False
    may_give_probabilities: bool = False
    optimizer_specs: tuple[tuple[str, jax.sharding.PartitionSpec], ...] = ()
    trainable: str = ""
    ties: tuple[tuple[str, str], ...] = ()

    def trainable_mismatch(self, stored: str | None) -> str | None:
        """Return an error message if arrays were stored while other layers were trainable."""
        if not stored or stored == self.trainable or len(stored) != len(self.trainable):
            return None
        return (
            "The model was trained with other layers set to trainable, so its weights would go to "
            "the wrong layers. Set the flags as they were. To change them afterwards, use "
            "model.freeze, or wrap model.unwrap() anew."
        )


STATIC = {"static": True}

# The model whose ``apply`` is running. What is frozen is read from it in each pass and never kept
# in an adapter, so it is right however the arrays were split, and ``apply`` stays one function.
_RUNNING: contextvars.ContextVar["Model | None"] = contextvars.ContextVar("model", default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A pure function together with its parameters and state.

    You usually get one from ``jt.from_function``, ``jt.from_nnx`` or another wrapper.

    Attributes:
        apply: A pure function ``apply(params, state, x, key, train)`` of a batch ``x``, which
            returns ``(output, state, features)``. ``features`` is a dict of arrays that terms can
            read.
        params: The arrays that the optimizer trains.
        state: The arrays that the forward pass updates, such as batch statistics.
        unwrap_fn: A function ``(params, state)`` that builds the result of ``unwrap``.
        preprocess_fn: The function of the trainer's ``preprocess``, which ``fit`` fills in.
        statistics: The fitted statistics of that preprocessing.
        columns: The column names of the data frames on which ``fit`` trained the model.
        frozen: The arrays that ``freeze`` took out of ``params``, or None.
        row_keys: Which of ``"exposure"`` and ``"offset"`` the training data had. Data on which the
            model is scored must have them too.
        rules: What the model's own library does in training, which a wrapper fills in.
        half_dtypes: During training, the path and the own type of each half-precision parameter.
            ``params`` then holds a float32 master copy, which is rounded for each forward pass.

    >>> def apply(params, state, x, key, train):
    ...     hidden = jnp.tanh(x @ params["w"])
    ...     return hidden.sum(-1), state, {"hidden": hidden}
    >>> jt.Model(apply, {"w": jnp.ones((2, 3))})(jnp.zeros((5, 2))).shape
    (5,)
    """

    apply: ApplyFn = dataclasses.field(metadata=STATIC)
    params: PyTree
    state: PyTree = None
    _: dataclasses.KW_ONLY
    unwrap_fn: Callable[[PyTree, PyTree], Any] | None = dataclasses.field(
        default=None, metadata=STATIC
    )
    preprocess_fn: PreprocessFn | None = dataclasses.field(default=None, metadata=STATIC)
    statistics: Statistics = dataclasses.field(default_factory=dict)
    columns: Columns = dataclasses.field(default=(), metadata=STATIC)
    frozen: PyTree = None
    row_keys: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    rules: Rules = dataclasses.field(default=Rules(), metadata=STATIC, repr=False)
    half_dtypes: tuple[Any, ...] = dataclasses.field(default=(), metadata=STATIC, repr=False)

    def __call__(self, x: Any) -> PyTree:
        """Return the model's output for the batch of inputs ``x``, in evaluation mode."""
        matching_columns({"x": x}, self.columns)
        check_pandas_alignment({"x": x})
        with naming_columns({"x": x}):
            x = as_array_tree(x, "x")
            check_values({"x": x}, finite=())
        return self.forward(x, jax.random.key(0), train=False)[0]

    def unwrap(self, *, drop_preprocess: bool = False) -> Any:
        """Return the kind of object that was wrapped, with this model's parameters and state.

        That object cannot hold the preprocessing. So a model that has some is refused, unless you
        pass ``drop_preprocess=True`` and preprocess the object's inputs yourself.
        """
        if self.preprocess_fn and not drop_preprocess:
            raise ValueError(
                "This model has preprocessing, which the unwrapped object would lack, so it would "
                "predict wrongly from raw inputs. Predict with model(x) or jt.export, which "
                "include it. Or call unwrap(drop_preprocess=True), and give the result the inputs "
                "model.preprocess_fn(model.statistics, {'x': x})['x']."
            )
        params = all_params(in_own_dtypes(self))
        return self.unwrap_fn(params, self.state) if self.unwrap_fn else params

    def freeze(self, select: Selector) -> Self:
        """Return a model that does not train the arrays for which ``select(path, array)`` is true.

        A ``path`` is a string such as ``"layers/0/kernel"``. The selected arrays move to
        ``frozen``, and None takes their place in ``params``. They get no gradient and no optimizer
        state, and a run keeps one copy of them in memory and one on disk. If all the parameters of
        a batch norm are frozen, so are its running statistics, and it normalises with them in
        training too. Of a tied NNX parameter, select all paths or none. A whole layer that has
        several names goes by the one under which ``params`` holds it.

        >>> list(jax.tree.leaves(model.freeze(lambda path, array: path == "w").params)[0].shape)
        [3]
        """
        if not callable(select):
            raise TypeError(f"freeze takes a function (path, array) -> bool, got {select!r}.")
        chosen = {
            path for path, a in jax.tree.leaves_with_path(self.params) if select(path_name(path), a)
        }
        arrays = named_leaves(self.params)
        for own, other in self.rules.ties:
            with contextlib.suppress(KeyError):  # it is frozen, or select knows only params' paths
                if bool(select(own, arrays[own])) != bool(select(other, arrays[own])):
                    raise ValueError(
                        f"{own!r} and {other!r} are one tied parameter, but the function given to "
                        f"freeze chose only one of them. Choose both, or neither."
                    )
        if not chosen:
            raise ValueError(
                f"The function given to freeze chose no parameter. Make it return True for at "
                f"least one of the paths {list(arrays)}."
            )
        params = jax.tree.map_with_path(lambda p, a: None if p in chosen else a, self.params)
        return self.replace(params=params, frozen=complement(params, all_params(self)))

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the given fields, such as ``params``, are replaced."""
        return dataclasses.replace(self, **changes)

    def forward(
        self,
        x: PyTree,
        key: jax.Array,
        *,
        train: bool,
        dtype: jax.typing.DTypeLike | None = None,
        batch: Batch | None = None,
    ) -> tuple[PyTree, PyTree, Features]:
        """Preprocess ``x`` and call ``apply``, returning ``(output, state, features)``.

        Args:
            x: A batch of inputs.
            key: The random key for dropout and any other randomness in the model.
            train: Whether the model is in training mode.
            dtype: If given, the floating-point type in which to compute.
            batch: The rest of the batch, for preprocessing that reads keys other than ``x``.
        """
        params, x = all_params(in_own_dtypes(self)), as_inputs(self, x)
        if self.preprocess_fn:
            x = preprocess_batch(self, (batch or {}) | {"x": x})["x"]
        params = params if dtype is None else cast_floats(params, dtype)
        outer = _RUNNING.set(self)
        try:
            with digest_scope("model"):
                result = with_inputs_in(
                    dtype, lambda x: users_call(self.apply, params, self.state, x, key, train), x
                )
        finally:
            _RUNNING.reset(outer)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], Mapping)):
            raise TypeError(
                "A Model's apply(params, state, x, key, train) must return (output, state, "
                "features), with a dict of features. For apply(params, x), use jt.from_function."
            )
        output, state, features = result
        state = conform(state, self.state, "The model's state")
        if self.frozen is not None and not self.rules.freezes_statistics:
            state = _with_frozen_state(self, state)
        return output, state, dict(features)


def with_masters(model: Model, params: PyTree) -> Model:
    """Return ``model`` with ``params``, which are float32 where its own are in half precision."""
    own = jax.tree.leaves_with_path(model.params)
    half = tuple((path, leaf.dtype) for path, leaf in own if is_half(leaf))
    return model.replace(params=params, half_dtypes=model.half_dtypes or half)


def in_own_dtypes(model: Model) -> Model:
    """Round any master copies to the types that the model was built with."""
    if not (own := dict(model.half_dtypes)):
        return model
    params = jax.tree.map_with_path(lambda p, a: a.astype(own[p]) if p in own else a, model.params)
    return model.replace(params=params, half_dtypes=())


def as_inputs(model: Model, x: PyTree) -> PyTree:
    """Convert ``x`` to JAX arrays, with uint8 as float so that ``x - 128`` cannot wrap."""
    floats = [a.dtype for a in jax.tree.leaves(all_params(model)) if is_float(a)]
    widest = max([jnp.dtype(jnp.float32), *floats], key=lambda dtype: dtype.itemsize)
    dtype = jax.dtypes.canonicalize_dtype(widest)
    return jax.tree.map(lambda a: jnp.asarray(a, dtype if a.dtype == "uint8" else None), x)


def preprocess_batch(model: Model, batch: Batch) -> Batch:
    """Apply the fitted preprocessing to ``batch``, if the model has any."""
    if model.preprocess_fn is None:
        return batch
    try:
        with digest_scope("preprocess"):
            changed = users_call(model.preprocess_fn, model.statistics, batch.copy())
    except KeyError as error:
        raise (ValueError if model.statistics else UnfittedError)(
            f"preprocess read the key {error}, but it is also applied at prediction, where a "
            f"batch holds only 'x'. Return {{**batch, 'x': ...}}, and test for other keys with "
            f"`in`."
        ) from error
    if not isinstance(changed, Mapping) or "x" not in changed:
        raise TypeError("preprocess must return a batch, such as {**batch, 'x': new_x}.")
    return dict(changed)


def all_params(holder: Any) -> PyTree:
    """The trained and the frozen parameters of a model or a train state, as one tree."""
    return merged(holder.params, holder.frozen)


def complement(params: PyTree, whole: PyTree) -> PyTree:
    """The arrays of ``whole`` where ``params`` has None, with None for the others."""
    arrays = jax.tree.map(lambda own, a: a if own is None else None, params, whole, is_leaf=is_none)
    return jax.tree.map(jnp.asarray, arrays)


def frozen_paths(params: PyTree) -> dict[str, bool]:
    """For an adapter's ``apply``: whether each parameter and layer, by path, is wholly frozen.

    It is empty if nothing is frozen, or if ``params`` is only a part of the running model's.
    """
    model = _RUNNING.get()
    if model is None or model.frozen is None:
        return {}
    is_whole = named_leaves(params).keys() == named_leaves(all_params(model)).keys()
    return _frozen_paths_of(model) if is_whole else {}


def is_frozen(layer: str, paths: Mapping[str, bool]) -> bool:
    """Whether a layer is frozen. One without parameters follows the nearest layer around it."""
    return next((paths[path] for path in _outwards(layer) if path in paths), False)


def _frozen_paths_of(model: Model) -> dict[str, bool]:
    return {
        path: frozen
        for frozen, tree in ((True, model.frozen), (False, model.params))
        for name in named_leaves(tree)
        for path in _outwards(name)
    }


def _outwards(path: str) -> list[str]:
    """``a/b``, ``a`` and the root, whose path is empty."""
    names = path.split("/")
    return ["/".join(names[:length]) for length in range(len(names), -1, -1)]


def _with_frozen_state(model: Model, new: PyTree) -> PyTree:
    """``new``, with the old value of each entry at the path of a wholly frozen layer."""
    # Neither the root nor an array's place in a list says that an entry belongs to it.
    in_lists = {name for name in named_leaves(model.frozen) if name.rpartition("/")[2].isdigit()}
    paths = _frozen_paths_of(model)
    layers = {path: paths[path] for path in paths.keys() - in_lists - {""}}
    return jax.tree.map_with_path(
        lambda path, old, new: old if is_frozen(path_name(path), layers) else new, model.state, new
    )


def constrained(model: Model, params: PyTree) -> PyTree:
    """``params`` under the model's own constraints, which leave frozen arrays alone."""
    if model.rules.constrain is None:
        return params
    whole = model.rules.constrain(all_params(model.replace(params=params)), model.state)

    def kept(old: jax.Array | None, new: jax.Array) -> jax.Array | None:
        if old is None or new.dtype == old.dtype:
            return None if old is None else new
        # Where a constraint has merely rounded a master copy, keep its digits.
        return jnp.where(new == old.astype(new.dtype), old, new.astype(old.dtype))

    return jax.tree.map(kept, params, whole, is_leaf=is_none)


def with_constant_outputs(model: Model) -> Model:
    """Return a model whose results are constants, to trace code without what the model does."""

    def blank(params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool) -> Any:
        def constant(path: jax.tree_util.KeyPath, like: Any) -> jax.Array:
            return jnp.full(like.shape, zlib.crc32(path_name(path).encode()) % 127, like.dtype)

        output, _, features = jax.eval_shape(lambda: model.apply(params, state, x, key, train))
        output, features = jax.tree.map_with_path(constant, (output, features))
        return output, state, features

    return model.replace(apply=blank)
