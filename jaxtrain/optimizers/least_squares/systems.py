"""The damped linear problem, solved in the space of the parameters or in that of the residuals.

With the Jacobian J, the ridge d and the damping D (both diagonal), a system finds the step v that
minimises ``|r + Jv|^2 + (p + v)'d(p + v) + v'Dv``. It is asked several times, with one factor.

That factor is Cholesky's, of a product such as J'J. The product squares the condition number, so
for a damping that it cannot resolve, the same factor comes from a QR factorisation of J itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_solve

from jaxtrain.optimizers.least_squares.problem import Problem

CHUNK_BYTES = 2**26  # of the Jacobian, computed at once
MAX_BYTES = 16 * 2**30

_PANEL = 300  # rows in one product; fewer run slowly, and more waste work below the diagonal

Damping = Callable[[jax.Array], jax.Array]  # from each parameter's curvature
_ByTerm = dict[str, jax.Array]


class Guess(NamedTuple):
    move: jax.Array
    residuals: jax.Array  # after it
    expected: Any  # what the linear problem gave for those, if the system keeps track


class InParameters:
    """Factor J'J + d + D. It is summed over chunks of rows, so a large J is never held whole."""

    def __init__(self, problem: Problem, damping: Damping, by_qr: jax.Array) -> None:
        chunks, start = _chunks(problem), problem.start

        def add_chunk(number: jax.Array, totals: tuple[jax.Array, _ByTerm]) -> Any:
            parts = problem.jacobian(number, chunks)
            upper = _either(by_qr, _triangle, _upper_product, _joined(parts), totals[0])
            return upper, optax.tree.add(totals[1], _squares(parts))

        self._pull_back: Callable[[jax.Array], tuple[jax.Array]]  # from r to J'r
        if chunks == 1:
            parts = problem.jacobian(0, 1)
            matrix, upper, self.squares = _joined(parts), None, _squares(parts)
            self._pull_back = lambda residuals: (matrix @ residuals,)
        else:
            zeros = (
                jnp.zeros((start.size,) * 2, start.dtype),
                dict.fromkeys(problem.blocks, 0 * start),
            )
            upper, self.squares = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
            matrix, self._pull_back = upper[:, :0], jax.vjp(problem.residuals, start)[1]
        self.curvature = sum(self.squares.values(), problem.ridge)
        self.damping, self._problem = damping(self.curvature), problem
        self.factor = _either(
            by_qr, _by_qr, _by_cholesky, matrix, upper, problem.ridge + self.damping
        )

    def slope(self, residuals: jax.Array) -> jax.Array:
        """J'r."""
        return self._pull_back(residuals)[0]

    def origin(self, residuals: jax.Array) -> Guess:
        """The guess whose correction is the step of the linear problem."""
        return Guess(jnp.zeros_like(self.damping), residuals, None)

    def corrected(self, guess: Guess) -> tuple[jax.Array, Any]:
        """A better ``move``, and its ``expected``."""
        move, problem = guess.move, self._problem
        pull = self.slope(guess.residuals) + problem.ridge * (problem.start + move)
        return move - _solve(self.factor, pull + self.damping * move), None


class InResiduals:
    """Factor J (d + D)^-1 J' + I, which gives the same step by the push-through identity."""

    def __init__(self, problem: Problem, damping: Damping, by_qr: jax.Array) -> None:
        chunks, size = _chunks(problem), problem.start.size
        if chunks == 1:
            parts = problem.jacobian(0, 1)
        else:
            stacked = jax.lax.map(lambda n: problem.jacobian(n, chunks), jnp.arange(chunks))
            parts = {name: each.swapaxes(0, 1).reshape(size, -1) for name, each in stacked.items()}
        sizes = {name: block.scales.size for name, block in problem.blocks.items()}
        jacobian = _joined({name: parts[name][:, : sizes[name]] for name in sizes}).T
        self.squares = _squares(parts)
        self.curvature = sum(self.squares.values(), problem.ridge)
        self.damping = damping(self.curvature)
        self._root = jnp.sqrt(problem.ridge + self.damping)
        self._shrunk = -problem.ridge * problem.start / self._root**2
        self._jacobian = jacobian / self._root[None]
        ones = jnp.ones(len(jacobian), jacobian.dtype)
        self.factor = _either(by_qr, _by_qr, _by_cholesky, self._jacobian, None, ones)

    def slope(self, residuals: jax.Array) -> jax.Array:
        return self._root * (residuals @ self._jacobian)

    def origin(self, residuals: jax.Array) -> Guess:
        after = residuals + self._jacobian @ (self._root * self._shrunk)
        return Guess(self._shrunk, after, jnp.zeros_like(residuals))

    def corrected(self, guess: Guess) -> tuple[jax.Array, Any]:
        change = _solve(self.factor, guess.residuals - guess.expected)
        return guess.move - change @ self._jacobian / self._root, guess.expected + change


def system_for(problem: Problem, damping: Damping, by_qr: jax.Array) -> InParameters | InResiduals:
    """The smaller of the two."""
    _check_size(problem)
    system = InResiduals if problem.size < problem.start.size else InParameters
    return system(problem, damping, by_qr)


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


def _joined(jacobians: _ByTerm) -> jax.Array:
    return jnp.concatenate([each.T for each in jacobians.values()]).T


def _squares(jacobians: _ByTerm) -> _ByTerm:
    """Each term's share of the diagonal of J'J."""
    return {name: (each**2).sum(1) for name, each in jacobians.items()}


def _either(first: jax.Array, a: Callable[..., Any], b: Callable[..., Any], *arrays: Any) -> Any:
    """A ``cond`` that still takes only one branch under the ``vmap`` of a sweep."""
    return sequential_vmap(lambda first, arrays: jax.lax.cond(first, a, b, *arrays))(first, arrays)


def _upper_product(matrix: jax.Array, upper: jax.Array | None = None) -> jax.Array:
    """``upper + matrix @ matrix.T``, in panels of rows so as to skip most of the lower half."""
    panels = jnp.array_split(matrix, min(8, max(1, round(len(matrix) / _PANEL))))
    blocks = [
        [a @ b.T if j >= i else jnp.zeros((len(a), len(b)), a.dtype) for j, b in enumerate(panels)]
        for i, a in enumerate(panels)
    ]
    return jnp.block(blocks) if upper is None else upper + jnp.block(blocks)


def _triangle(matrix: jax.Array, upper: jax.Array | None) -> jax.Array:
    """The upper triangle R for which R'R is ``upper.T @ upper + matrix @ matrix.T``."""
    return jnp.linalg.qr((matrix if upper is None else jnp.hstack([matrix, upper.T])).T, mode="r")


def _by_cholesky(matrix: jax.Array, upper: jax.Array | None, diagonal: jax.Array) -> jax.Array:
    """The lower factor, or NaN. LAPACK stores by columns, so the transpose costs it no copy."""
    total = _upper_product(matrix, upper) + jnp.diag(diagonal)
    return jax.lax.linalg.cholesky(total.T, symmetrize_input=False)


def _by_qr(matrix: jax.Array, upper: jax.Array | None, diagonal: jax.Array) -> jax.Array:
    return _triangle(jnp.hstack([matrix, jnp.diag(jnp.sqrt(diagonal))]), upper).T


def _solve(factor: jax.Array, vector: jax.Array) -> jax.Array:
    return cho_solve((factor, True), vector)
