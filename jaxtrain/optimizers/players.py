"""Several optimizers that act in turn, each on its own terms and parameters."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import accepts, check_choice, check_count
from jaxtrain.core.immutable import cached
from jaxtrain.core.model import Selector, constrained
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, conform, merged, named_leaves, path_name
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.guard import with_nan_for_bad_gradients
from jaxtrain.core.step.optax_adapter.adapter import as_solver
from jaxtrain.core.step.reduce import Measurement, WeightedSum, loss_sum
from jaxtrain.core.step.solver import Needs, Proposal, Solver, Step
from jaxtrain.core.terms.controller import is_held
from jaxtrain.core.terms.objective import Objective, is_switched_off

_Arrays = tuple[PyTree, tuple[PyTree, ...]]  # all the parameters, and each player's state
_Outcome = tuple[_Arrays, Measurement]


@dataclasses.dataclass(frozen=True, eq=False)
class Player:
    """An optimizer that lowers some of the terms in some of the parameters, for ``jt.alternate``.

    Attributes:
        optimizer: An optax optimizer, or ``jt.optimizers.levenberg_marquardt()``. It counts only
            the player's own turns.
        terms: The names of the terms whose mu-weighted sum it lowers.
        select: A function ``select(path, array)`` that is true for the parameters that it trains.
        every: The player acts when ``step + 1`` is a multiple of this, and costs nothing otherwise.

    >>> lazy = jt.Player(optax.sgd(0.1), ["l2"], lambda path, array: path == "w", every=16)
    """

    optimizer: Any
    terms: Sequence[str]
    select: Selector
    _: dataclasses.KW_ONLY
    every: int = 1

    def __post_init__(self) -> None:
        vars(self)["terms"] = (self.terms,) if isinstance(self.terms, str) else tuple(self.terms)
        check_count("every", self.every)
        if isinstance(self.optimizer, Alternation) or not hasattr(self.optimizer, "init"):
            raise TypeError(
                f"A player needs one optimizer, such as optax.adam(1e-4); got {self.optimizer!r}."
            )
        if not self.terms:
            raise ValueError("A player needs at least one term to lower, such as ['task'].")
        if not accepts(self.select, 2):
            raise TypeError(
                f"select must be a function (path, array) -> bool, got {self.select!r}."
            )


def alternate(*players: Player) -> Solver:
    """Let players act in turn, as a GAN's critic and generator do. Pass it as the optimizer.

    In a step, the players act in order on the same batch, and each sees the parameters that the one
    before left. One model holds all the networks. A term's value in the history is its mean over
    the turns of the player that lowers it most often.

    >>> optimizer = jt.alternate(
    ...     jt.Player(optax.sgd(0.1), ["task"], lambda path, array: True),
    ...     jt.Player(optax.sgd(0.1), ["l2"], lambda path, array: path == "w", every=16),
    ... )
    """
    if not players or not all(isinstance(player, Player) for player in players):
        raise TypeError("jt.alternate takes one or more jt.Player, each as an argument of its own.")
    return Alternation(players)


@dataclasses.dataclass(frozen=True, eq=False)
class Alternation(Solver):
    """Its state is a tuple with the state of each player's solver."""

    players: tuple[Player, ...]
    lowers_the_sum = False

    def check(self, objective: Objective, params: PyTree) -> None:
        paths = list(named_leaves(params))
        for number, player in enumerate(self.players):
            for name in player.terms:
                check_choice(f"A term of player {number}", name, objective.terms)
            if not jax.tree.leaves(_own(player, params)):
                raise ValueError(f"Player {number} selects no parameter. Their paths are {paths}.")
        trained = {path for player in self.players for path in named_leaves(_own(player, params))}
        if idle := [path for path in paths if path not in trained]:
            raise ValueError(f"No player trains {idle}. Select them, or use model.freeze.")
        for name, term in objective.terms.items():
            every, rule = self._period(name), objective.controllers.get(name)
            if not (is_switched_off(objective, name) or any(name in p.terms for p in self.players)):
                raise ValueError(
                    f"No player lowers the term {name!r}. Name it in one, or give it mu=0."
                )
            steers = rule and rule.feedback and not is_held(rule)
            if (term.optimizer and every > 1) or (steers and max(every, self._period("task")) > 1):
                raise ValueError(
                    f"The term {name!r} has an optimizer of its own or a rule for mu, which needs "
                    f"its values, and the task's, in every step. Give their players every=1, or "
                    f"use a number or a schedule for mu."
                )

    def init(self, params: PyTree) -> PyTree:
        return tuple(solver.init(_own(player, params)) for player, solver, _ in self._each())

    def propose(self, step: Step) -> Proposal:
        """Metrics and batch statistics come from the first player that acts in every step."""
        state, measurements = step.state, []
        arrays = state.params, state.opt_state
        for number, player in enumerate(self.players):
            act = functools.partial(self._turn, number, step)
            if player.every == 1 or (step.due is not None and f"player {number}" in step.due):
                arrays, measured = act(arrays)
            else:
                measured = jax.tree.map(jnp.zeros_like, jax.eval_shape(act, arrays)[1])
                measured = measured._replace(
                    memories={name: state.terms[name].memory for name in measured.memories}
                )
                if step.due is None:
                    is_turn = (state.step + 1) % player.every == 0
                    arrays, measured = _acted_if(step, is_turn, act, (arrays, measured))
            measurements.append(measured)
        return Proposal(arrays[0], self._merged(step, measurements), lambda: arrays)

    def periods(self) -> dict[str, int]:
        return {f"player {number}": p.every for number, p in enumerate(self.players) if p.every > 1}

    def needs(self, opt_state: PyTree) -> Needs:
        each = (solver.needs(own) for _, solver, own in self._each(opt_state))
        return next(
            (needs for needs in each if needs.all_rows), Needs("jt.alternate", true_gradient=True)
        )

    def curved_terms(self, objective: Objective, names: Collection[str]) -> Collection[str]:
        """Those of the player from which the task is measured."""
        own = next((p for p in self.players if p.every == 1 and "task" in p.terms), None)
        return as_solver(own.optimizer).curved_terms(objective, own.terms) if own else ()

    def faults(self, step: Step) -> dict[str, jax.Array]:
        each = (solver.faults(self._step_of(n, step)) for n, solver in enumerate(self._solvers))
        return {message: applies for faults in each for message, applies in faults.items()}

    def evaluation_params(self, params: PyTree, opt_state: PyTree) -> PyTree:
        for player, solver, own_state in self._each(opt_state):
            own = _own(player, params)
            point = solver.evaluation_params(own, own_state)
            params = params if point is own else merged(point, params)
        return params

    def columns(self, old: TrainState, new: TrainState) -> dict[str, jax.Array]:
        return {
            f"{name}/{number}": value
            for number, solver in enumerate(self._solvers)
            for states in [(self._state_of(number, old), self._state_of(number, new))]
            for name, value in solver.columns(*states).items()
        }

    def warning(self, opt_state: PyTree) -> str | None:
        each = (solver.warning(own) for _, solver, own in self._each(opt_state))
        return next(filter(None, each), None)

    def is_spent(self, state: TrainState) -> bool | jax.Array:
        each = enumerate(self._solvers)
        return jnp.array([solver.is_spent(self._state_of(n, state)) for n, solver in each]).all()

    def setting_paths(self, opt_state: PyTree) -> list[str]:
        paths = (solver.setting_paths(own) for _, solver, own in self._each(opt_state))
        return [f"{number}/{path}" for number, own in enumerate(paths) for path in own]

    def fingerprint(self, params: PyTree, opt_state: PyTree) -> PyTree:
        return [
            (
                solver.fingerprint(_own(p, params), own),
                p.every,
                zlib.crc32(repr(p.terms).encode()) / 2,
            )
            for p, solver, own in self._each(opt_state)
        ]

    @property
    def _solvers(self) -> list[Solver]:
        return cached(self, "solvers", lambda own: [as_solver(p.optimizer) for p in own.players])

    def _each(self, opt_state: PyTree = None) -> Iterator[tuple[Player, Solver, PyTree]]:
        states = opt_state or [None] * len(self.players)
        return zip(self.players, self._solvers, states, strict=True)

    def _turn(self, number: int, step: Step, arrays: _Arrays) -> _Outcome:
        """Return the arrays after a player has acted, and what it measured."""
        state = step.state.replace(params=arrays[0], opt_state=arrays[1])
        own = self._step_of(number, step._replace(state=state))
        grads, measured, result = self._solvers[number].propose(own)
        params, opt_state = conform(
            result(), (own.state.params, own.state.opt_state), "A player's state"
        )
        params = merged(with_nan_for_bad_gradients(params, grads), state.params)
        params = constrained(live_model(step.loss.model, state), params)
        if self.players[number].every > 1:  # so that its turn does not compute the metrics
            sums = {name: measured.totals.sums[name] for name in self.players[number].terms}
            measured = Measurement(measured.totals._replace(sums=sums), None, measured.memories)
        opt_states = (*arrays[1][:number], opt_state, *arrays[1][number + 1 :])
        return (params, opt_states), measured

    def _step_of(self, number: int, step: Step) -> Step:
        """Return the problem of one player: its terms, as a function of its parameters."""
        forward = dataclasses.replace(step.loss.forward, held=step.state.params)
        loss = dataclasses.replace(step.loss, forward=forward, only=self.players[number].terms)
        if loss.model.rules.loss and not self._leads(number, step.state.params):
            rules = dataclasses.replace(loss.model.rules, loss=None)  # the model's own count once
            loss = dataclasses.replace(loss, model=loss.model.replace(rules=rules))
        return step._replace(loss=loss, state=self._state_of(number, step.state))

    def _leads(self, number: int, params: PyTree) -> bool:
        """Whether a player is, for some parameter, the first of those that train it most often."""
        order = sorted(range(len(self.players)), key=lambda n: self.players[n].every)
        paths = [named_leaves(_own(player, params)).keys() for player in self.players]
        return bool(
            set(paths[number]).difference(*(paths[n] for n in order[: order.index(number)]))
        )

    def _state_of(self, number: int, state: TrainState) -> TrainState:
        return state.replace(
            params=_own(self.players[number], state.params), opt_state=state.opt_state[number]
        )

    def _period(self, name: str) -> int:
        return min((player.every for player in self.players if name in player.terms), default=1)

    def _merged(self, step: Step, measurements: list[Measurement]) -> Measurement:
        """Take each term from the player that lowers it most often, as a sum over its own turns."""
        loss, weights = step.loss, step.loss.weights(step.state)
        by_period = sorted(
            zip(self.players, measurements, strict=True), key=lambda pair: pair[0].every
        )
        owners = {
            name: next((m for p, m in by_period if name in p.terms), None) for name in weights
        }
        base = by_period[0][1]
        if by_period[0][0].every > 1 or any(owner is None for owner in owners.values()):
            unowned = [name for name, owner in owners.items() if owner is None] or ["task"]
            base = dataclasses.replace(loss, only=unowned).measure(step.state, step.batch, step.key)
        sources = {name: owner or base for name, owner in owners.items()}

        def by_term(field: str) -> dict[str, PyTree]:
            tables = {name: getattr(source.totals, field) for name, source in sources.items()}
            return {name: table[name] for name, table in tables.items() if name in table}

        sums = {
            name: own
            if self._period(name) == 1 or isinstance(own, WeightedSum)
            else WeightedSum(own, sources[name].totals.weight)
            for name, own in by_term("sums").items()
        }
        total = loss_sum(weights, sums, base.totals.weight, base.totals.model_losses)
        totals = base.totals._replace(
            values=by_term("values"),
            means=by_term("means"),
            weighted=by_term("weighted"),
            term_grads=by_term("term_grads"),
            loss=_total([*by_term("weighted").values(), *base.totals.model_losses]),
            sums=base.totals.sums | sums | {"loss": total},
            vetoes=sum((each.totals.vetoes for each in measurements), base.totals.vetoes),
        )
        memories = {name: s.memories[name] for name, s in sources.items() if name in s.memories}
        return Measurement(totals, base.model_state, memories, sources["task"].curvatures)


def _acted_if(
    step: Step, is_turn: jax.Array, act: Callable[[_Arrays], _Outcome], before: _Outcome
) -> _Outcome:
    """A loop of one turn or none, as a ``cond`` would copy the arrays of a player that sits out."""
    if step.allows_grad:  # which such a loop does not
        return jax.lax.cond(is_turn, lambda: act(before[0]), lambda: before)
    return jax.lax.fori_loop(0, is_turn.astype(int), lambda _, last: act(last[0]), before)


def _own(player: Player, params: PyTree) -> PyTree:
    """Return the parameters with None for those that a player does not train."""
    return jax.tree.map_with_path(
        lambda path, a: a if player.select(path_name(path), a) else None, params
    )


@standard_promotion()
def _total(values: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, values)
