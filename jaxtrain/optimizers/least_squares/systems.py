"""The damped linear problem, solved in the space of the parameters or in that of the residuals.

With the Jacobian J, the ridge d and the damping D (both diagonal), a system finds the step v that
minimises ``|r + Jv|^2 + (p + v)'d(p + v) + v'Dv``. It is asked several times, with one factor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from jaxtrain.optimizers.least_squares.problem import Problem

CHUNK_BYTES = 2**26  # of the Jacobian, computed at once
MAX_BYTES = 16 * 2**30

_PANEL = 200  # rows in one product; fewer run slowly, and more waste work below the diagonal

Damping = Callable[[jax.Array], jax.Array]  # from each parameter's curvature


class Guess(NamedTuple):
    move: jax.Array
    residuals: jax.Array  # after it
    expected: Any  # what the linear problem gave for those, if the system keeps track


class InParameters:
    """Factor J'J + d + D. It is summed over chunks of rows, so a large J is never held whole."""

    def __init__(self, problem: Problem, damping: Damping) -> None:
        chunks, start = _chunks(problem), problem.start

        def add_chunk(number: jax.Array, total: jax.Array) -> jax.Array:
            parts = problem.jacobian(number, chunks).values()
            return total + _upper_product([_panels(jnp.concatenate(list(parts), 1))])

        self._pull_back: Callable[[jax.Array], tuple[jax.Array]]  # from r to J'r
        if chunks == 1:  # J is kept, in pieces: joining them would copy it twice
            terms = [_panels(part) for part in problem.jacobian(0, 1).values()]
            matrix, self._pull_back = _upper_product(terms), lambda r: (_times_vector(terms, r),)
        else:
            zeros = jnp.zeros((start.size, start.size), start.dtype)
            matrix = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
            self._pull_back = jax.vjp(problem.residuals, start)[1]
        self.curvature = jnp.diag(matrix) + problem.ridge
        self.damping = damping(self.curvature)
        self._problem, self._factor = problem, _cholesky(matrix, problem.ridge + self.damping)
        self.factored = jnp.isfinite(self._factor[-1, -1])

    def origin(self, residuals: jax.Array) -> Guess:
        """The guess whose correction is the step of the linear problem."""
        return Guess(jnp.zeros_like(self.damping), residuals, None)

    def corrected(self, guess: Guess) -> tuple[jax.Array, Any]:
        """A better ``move``, and its ``expected``."""
        move, problem, (slope,) = guess.move, self._problem, self._pull_back(guess.residuals)
        pull = slope + problem.ridge * (problem.start + move) + self.damping * move
        return move - _solve(self._factor, pull), None


class InResiduals:
    """Factor J (d + D)^-1 J' + I, which gives the same step by the push-through identity."""

    def __init__(self, problem: Problem, damping: Damping) -> None:
        chunks, size = _chunks(problem), problem.start.size
        if chunks == 1:
            parts = problem.jacobian(0, 1)
        else:
            stacked = jax.lax.map(lambda n: problem.jacobian(n, chunks), jnp.arange(chunks))
            parts = {name: each.swapaxes(0, 1).reshape(size, -1) for name, each in stacked.items()}
        sizes = {name: block.scales.size for name, block in problem.blocks.items()}
        jacobian = jnp.concatenate([parts[name][:, : sizes[name]] for name in sizes], 1).T
        self.curvature = (jacobian**2).sum(0) + problem.ridge
        self.damping = damping(self.curvature)
        self._root = jnp.sqrt(problem.ridge + self.damping)
        self._shrunk = -problem.ridge * problem.start / self._root**2
        self._jacobian = jacobian / self._root[None]
        matrix = _upper_product([_panels(self._jacobian)])
        self._factor = _cholesky(matrix, jnp.ones(len(matrix), matrix.dtype))
        self.factored = jnp.isfinite(self._factor[-1, -1])

    def origin(self, residuals: jax.Array) -> Guess:
        after = residuals + self._jacobian @ (self._root * self._shrunk)
        return Guess(self._shrunk, after, jnp.zeros_like(residuals))

    def corrected(self, guess: Guess) -> tuple[jax.Array, Any]:
        change = _solve(self._factor, guess.residuals - guess.expected)
        return guess.move - change @ self._jacobian / self._root, guess.expected + change


def system_for(problem: Problem, damping: Damping) -> InParameters | InResiduals:
    """The smaller of the two."""
    _check_size(problem)
    return (InResiduals if problem.size < problem.start.size else InParameters)(problem, damping)


def _check_size(problem: Problem) -> None:
    residuals, size = problem.size, problem.start.size
    row = max(block.scales.shape[1] for block in problem.blocks.values()) * size
    numbers = 3 * min(residuals, size) ** 2 + 2 * (residuals * size if residuals < size else row)
    if (needed := numbers * problem.start.dtype.itemsize) > MAX_BYTES:
        raise ValueError(
            f"Levenberg-Marquardt would need {needed:,} bytes ({needed / 2**30:,.1f} GiB) for "
            f"{residuals:,} residuals and {size:,} parameters, and its limit is "
            f"{MAX_BYTES // 2**30} GiB. Use fewer rows, train fewer parameters with "
            f"model.freeze, or use an optimizer such as Adam."
        )


def _chunks(problem: Problem) -> int:
    most = max(len(block.scales) for block in problem.blocks.values())
    return min(most, -(-problem.size * problem.start.nbytes // CHUNK_BYTES))


def _panels(matrix: jax.Array) -> list[jax.Array]:
    return jnp.array_split(matrix, min(8, max(1, len(matrix) // _PANEL)))


def _upper_product(matrices: list[list[jax.Array]]) -> jax.Array:
    """The sum of each ``matrix @ matrix.T``, from its panels, skipping most of the lower half."""
    panels, dtype = matrices[0], matrices[0][0].dtype

    def block(i: int, j: int) -> jax.Array:
        zeros = jnp.zeros((len(panels[i]), len(panels[j])), dtype)
        return sum((each[i] @ each[j].T for each in matrices if j >= i), zeros)

    return jnp.block([[block(i, j) for j in range(len(panels))] for i in range(len(panels))])


def _times_vector(matrices: list[list[jax.Array]], vector: jax.Array) -> jax.Array:
    """``hstack(matrices) @ vector``, from their panels."""
    parts = jnp.split(vector, np.cumsum([each[0].shape[1] for each in matrices])[:-1])
    pairs = zip(matrices, parts, strict=True)
    return jnp.stack([jnp.concatenate([a @ part for a in each]) for each, part in pairs]).sum(0)


def _cholesky(upper: jax.Array, diagonal: jax.Array) -> jax.Array:
    """The lower factor, or NaN. LAPACK stores by columns, so the transpose costs it no copy."""
    return jax.lax.linalg.cholesky((upper + jnp.diag(diagonal)).T, symmetrize_input=False)


def _solve(factor: jax.Array, vector: jax.Array) -> jax.Array:
    return cho_solve((factor, True), vector)
