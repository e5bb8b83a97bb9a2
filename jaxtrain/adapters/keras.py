"""A model from a Keras 3 model on the JAX back end."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.adapters import keras_copies
from jaxtrain.adapters.conventions import Adapter, refuse_float8
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Features, Model, Rules, frozen_paths
from jaxtrain.core.pytrees import PyTree, checksum, is_traced, widen

_IN_USE = threading.RLock()  # layers note their losses on themselves, and a sweep has threads


def from_keras(model: Any) -> Model:
    """Wrap a Keras model that has been built.

    Set ``KERAS_BACKEND=jax`` before you import Keras. The result's ``.params`` is a list of the
    values of the trainable variables. The arguments of ``compile`` are not used.

    As in Keras, constraints are applied after each update, and regularizers and ``add_loss`` are
    added to the loss. Their sum is also the feature ``"losses"``. If a term reads that feature,
    they are counted only through that term.

    The built-in losses take logits, so they refuse a model that ends in a sigmoid or a softmax.

    >>> import os; os.environ["KERAS_BACKEND"] = "jax"
    >>> import keras
    >>> jt.from_keras(keras.Sequential([keras.Input([4]), keras.layers.Dense(3)]))(data["x"]).shape
    (64, 3)
    """
    import keras

    if keras.backend.backend() != "jax":
        raise ValueError("Keras is on another back end. Set KERAS_BACKEND=jax before importing it.")
    if not (isinstance(model, keras.Layer) and model.built):
        raise TypeError(
            "from_keras needs a built model. Begin it with keras.Input, or call it once."
        )
    adapter = _Keras(model)
    params, state = (
        [jnp.array(variable.value) for variable in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    )
    rules = Rules(
        constrain=adapter.constrain,
        loss="losses",
        mask="mask",
        freezes_statistics=True,
        may_give_probabilities=True,
        trainable="".join("01"[weight.trainable] for weight in model.weights),
    )
    return Model(adapter.apply, params, state, unwrap_fn=adapter.unwrap, rules=rules)


class _Keras(Adapter):
    """Runs the user's own layers, as they were set when they were wrapped."""

    def __init__(self, model: Any) -> None:
        self.model, self.layers = model, keras_copies.layers_of(model)
        self.statistics = _statistics(self.layers)
        self.variables = [*model.trainable_variables, *model.non_trainable_variables]
        self.trainable = [part.trainable for part in (*self.layers, *model.variables)]

    def apply(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[PyTree, PyTree, Features]:
        import keras

        own = self.variables[len(params) :]
        seeds = [variable.name == "seed_generator_state" for variable in own]
        seeded = [
            jax.random.bits(derive(key, "keras", n), value.shape, value.dtype)
            if seeds[n]
            else value
            for n, value in enumerate(state)
        ]
        half = any(
            value.dtype == jnp.bfloat16 and variable.dtype != "bfloat16"
            for variable, value in zip(self.variables, params, strict=False)
        )
        if train:
            self._check_training(half)
        values = list(zip(self.variables, [*params, *seeded], strict=True))
        with (
            self._as_wrapped(half, self._frozen(params)),
            keras.StatelessScope(values, collect_losses=True) as scope,
            _refreshed(self.layers),
        ):
            output, losses = self.model(x, training=train), self.model.losses
        new = [scope.get_current_value(variable) for variable in own]
        new = [old if seed else value for seed, old, value in zip(seeds, state, new, strict=True)]
        total = sum((jnp.sum(widen(loss)) for loss in losses), jnp.zeros(()))
        return output, new, {"losses": total, **_mask_of(output)}

    def constrain(self, params: PyTree, state: PyTree) -> PyTree:
        """What a Keras optimizer does after its update."""
        import keras

        trained = self.variables[: len(params)]
        if all(variable.constraint is None for variable in trained):
            return params
        values = list(zip(self.variables, [*params, *state], strict=True))
        with keras.StatelessScope(values) as scope:
            for variable in trained:
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable))
        return [scope.get_current_value(variable) for variable in trained]

    def unwrap(self, params: PyTree, state: PyTree) -> Any:
        with self._as_wrapped():
            trained = keras_copies.twin(self.model)
        variables = [*trained.trainable_variables, *trained.non_trainable_variables]
        for variable, value in zip(variables, [*params, *state], strict=True):
            variable.assign(jnp.array(value))  # Keras's own fit donates its variables
        for layer in _adapted(keras_copies.layers_of(trained)):
            layer.finalize_state()
        return trained

    def __reduce__(self) -> tuple[Any, ...]:
        with self._as_wrapped():
            return _Keras, (keras_copies.Packed(self.model),)

    def _frozen(self, params: PyTree) -> set[int]:
        """The ids of the variables and layers that ``freeze`` has made ``trainable=False``."""
        if not (paths := frozen_paths(params)):
            return set()
        frozen = {id(self.variables[n]): paths[str(n)] for n in range(len(params))}
        held = {number for number in frozen if frozen[number]}
        for layer in self.layers:
            own = [frozen[id(variable)] for variable in layer.variables if id(variable) in frozen]
            if own and all(own):
                held.update(map(id, keras_copies.layers_of(layer)))
        return held

    @contextlib.contextmanager
    def _as_wrapped(self, half: bool = False, frozen: Collection[int] = ()) -> Iterator[None]:
        """Undo for a while any later change to ``trainable``, which reorders the variables."""
        from keras import layers

        with _IN_USE:
            now = {id(variable) for variable in self.model.variables}
            if now != {id(variable) for variable in self.variables}:
                raise ValueError(
                    "This Keras model has gained or lost variables since it was wrapped. Wrap it "
                    "again with jt.from_keras, or change the copy that unwrap() gives instead."
                )
            parts = [*self.layers, *self.model.variables]
            before = [part.trainable for part in parts]
            flags = [
                flag and id(part) not in frozen
                for part, flag in zip(parts, self.trainable, strict=True)
            ]
            halved = [
                (layer, layer.dtype_policy, layer.autocast)
                for layer in self.layers
                if half and layer.dtype_policy.name in ("float32", "float64", "mixed_float16")
            ]
            try:
                keras_copies.set_trainable(parts, flags)
                for layer, _, _ in halved:
                    # An input may hold ids or years, so it is rounded only after it is centred,
                    # and only by a layer that computes with weights.
                    rounds = bool(layer.weights) and not isinstance(layer, layers.Normalization)
                    layer.dtype_policy = "mixed_bfloat16" if rounds else "float32"
                    layer.autocast &= rounds and not _needs_exact_input(layer)
                yield
            finally:
                keras_copies.set_trainable(parts, before)
                for layer, policy, autocast in halved:
                    layer.dtype_policy, layer.autocast = policy, autocast

    def _check_training(self, half: bool) -> None:
        import keras

        if any(getattr(v, "overwrite_with_gradient", False) for v in self.variables):
            raise refuse_float8("float8 quantization or overwrite_with_gradient")
        if len({_statistics(self.layers), self.statistics} - {None}) > 1:
            raise ValueError(
                "A Normalization layer was adapted after its model was wrapped, which copied the "
                "earlier statistics. Call adapt first, and then jt.from_keras."
            )
        for method in ("train_step", "compute_loss"):
            base = getattr(keras.Model, method)
            if getattr(type(self.model), method, base) is not base:
                raise ValueError(
                    f"{type(self.model).__name__} has its own {method}, which only Keras's fit "
                    f"calls. Express what it does as terms of the objective. Then remove the "
                    f"method, or wrap just its forward pass, as keras.Sequential([input, model]) "
                    f"does."
                )
        if not half and any(layer.compute_dtype == "float16" for layer in self.layers):
            raise ValueError(
                "This model computes in float16, whose small gradients round to 0 unless the loss "
                "is scaled, as only Keras's fit does. Use the policy 'mixed_bfloat16', or pass "
                "precision='bfloat16' to the trainer."
            )


def _adapted(layers: list[Any]) -> list[Any]:
    """The layers that compute with copies of their variables, which ``finalize_state`` renews."""
    import keras

    return [
        each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights
    ]


def _statistics(layers: list[Any]) -> int | None:
    """Return a checksum of what ``adapt`` sets, or None while a sweep traces the model's making."""
    values = [weight.value for layer in _adapted(layers) for weight in layer.weights]
    return None if is_traced(values) else checksum(values)


@contextlib.contextmanager
def _refreshed(layers: list[Any]) -> Iterator[None]:
    before = [(layer, layer.mean, layer.variance) for layer in _adapted(layers)]
    try:
        for layer, _, _ in before:
            layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in before:
            layer.mean, layer.variance = mean, variance


def _needs_exact_input(layer: Any) -> bool:
    """Whether it is a model, or is or holds a layer that centres its input or looks it up."""
    from keras import layers

    if hasattr(layer, "layers"):
        return True
    kinds = layers.Normalization, layers.BatchNormalization, layers.Rescaling, layers.Embedding
    return any(isinstance(each, kinds) for each in keras_copies.layers_of(layer))


def _mask_of(output: PyTree) -> Features:
    """The mask that Keras has attached to the output, which it hands to any layer that follows."""
    import keras

    masks = []

    def note(x: PyTree, mask: PyTree = None) -> PyTree:
        masks.append(mask)
        return x

    keras.layers.Lambda(note, mask=lambda x, mask: mask, autocast=False, name="mask")(output)
    return {"mask": masks[-1]} if jax.tree.leaves(masks) else {}
