"""Which arrays of the train state the run alone holds, and so may let a step overwrite."""

import weakref
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxtrain.core.pytrees import PyTree

T = TypeVar("T")


class Ownership:
    """An array is someone else's unless it was claimed, so a forgotten claim only costs a copy."""

    def __init__(self) -> None:
        self._own: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()

    def claim(self, tree: PyTree) -> None:
        """Mark arrays as the run's own, when a program or a checkpoint has just given them."""
        self._own.update((id(leaf), leaf) for leaf in jax.tree.leaves(tree))

    def share(self, tree: T) -> T:
        """Call it before anyone keeps arrays past the next step. That step will copy them."""
        for leaf in jax.tree.leaves(tree):
            self._own.pop(id(leaf), None)
        return tree

    def for_donation(self, tree: T) -> T:
        """The same values, in arrays that may be donated."""

        def leaf(array: Any) -> jax.Array:
            return array if self._own.pop(id(array), None) is not None else jnp.copy(array)

        return jax.tree.map(leaf, tree)

    def free(self, tree: PyTree) -> None:
        """Release the memory of those that are the run's own. Their shapes stay readable."""
        for leaf in jax.tree.leaves(tree):
            if self._own.pop(id(leaf), None) is not None:
                leaf.delete()
