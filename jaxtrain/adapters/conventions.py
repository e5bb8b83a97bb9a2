"""What the adapters share: how models commonly take their mode and hand out features."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from jaxtrain.core.model import Features
from jaxtrain.core.pytrees import PyTree

_TRUE_IN_TRAINING = ("train", "training", "is_training", "is_train", "enable_dropout")
_TRUE_IN_EVALUATION = ("deterministic", "use_running_average", "inference")


def parameters(fn: Callable[..., Any]) -> list[str]:
    """The names of the arguments of ``fn``, less those that ``functools.partial`` has fixed."""
    fixed = getattr(fn, "keywords", ())
    return [name for name in inspect.signature(fn).parameters if name not in fixed]


def mode_flags(names: Collection[str], train: bool) -> dict[str, Any]:
    """Values for whichever of ``names`` switch between training and evaluation."""
    flags = dict.fromkeys(_TRUE_IN_TRAINING, train) | dict.fromkeys(_TRUE_IN_EVALUATION, not train)
    return {name: value for name, value in flags.items() if name in names}


def optional_flags(fn: Callable[..., Any]) -> list[str]:
    """The mode arguments of ``fn`` that default to None, and so leave each layer its own mode."""
    known = inspect.signature(fn).parameters
    return [name for name in mode_flags(known, True) if known[name].default is None]


def split_features(result: PyTree, has_features: bool) -> tuple[PyTree, Features]:
    if not has_features:
        return result, {}
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError("With features=True the model must return (output, {name: array}).")
    return result


def sown_features(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, PyTree]:
    """Name Flax's sown values ``layer/name``, and a layer's own output just ``layer``."""
    features: dict[str, PyTree] = {}
    for name, value in tree.items():
        path = f"{prefix}{name}"
        if isinstance(value, Mapping):
            features |= sown_features(value, f"{path}/")
        else:
            only = isinstance(value, tuple) and len(value) == 1
            features[path.removesuffix("/__call__")] = value[0] if only else value
    return features


class Adapter:
    """Holds a model's structure without its arrays. Unlike a closure, it can be pickled."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """As for a function, so that a model and its copy are pytrees of one structure."""
        return self


def refuse_float8(layers: str) -> ValueError:
    return ValueError(
        f"This model has float8 layers, whose scales must be overwritten by their gradients, and "
        f"an optax optimizer cannot do that. Build it without {layers}, and train it with "
        f"precision='bfloat16'."
    )
