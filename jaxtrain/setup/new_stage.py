"""Continue from an earlier state, as ``fit(state=)`` does.

What the trainer defines as before goes on exactly. What it defines differently starts afresh. Each
part's definition is a digest of its traced functions, so one that is built anew is recognised.
"""

import contextlib
import dataclasses
import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.digests import digest_of
from jaxtrain.core.errors import warn
from jaxtrain.core.model import with_constant_outputs
from jaxtrain.core.pytrees import PyTree, conform, same_layout, shapes_of
from jaxtrain.core.state import Definitions, TrainState, live_model
from jaxtrain.core.step.optax_adapter.adapter import OptaxSolver, as_solver
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.controller import Controller, Signals
from jaxtrain.core.terms.objective import Objective, constant_weight, teachers_of
from jaxtrain.setup.datasets import continued_model, preprocess_digest
from jaxtrain.setup.first_state import StateInputs
from jaxtrain.setup.programs import Programs

_ROWS = 1920  # in which terms are traced, whatever the batch size. It has many divisors.


def continued_state(
    programs: Programs, inputs: StateInputs, batch_size: int, previous: TrainState | None
) -> TrainState:
    """Build a first state, and carry over from ``previous`` whatever is defined as it was."""
    fresh = programs.first_state(inputs, True, batch_size)
    fresh = fresh.replace(definitions=definitions_of(programs, fresh, inputs.sample))
    if previous is None:
        return fresh
    same = _defined_as_before(programs, fresh, previous)
    if "optimizer" not in same:  # it starts from the earlier one's result
        solver = as_solver(previous.definitions and previous.definitions.objects.get("optimizer"))
        point = solver.evaluation_params(previous.params, previous.opt_state)
        if point is not previous.params:
            model = continued_model(programs, previous.replace(params=point))
            model = inputs.model.replace(params=model.params, frozen=model.frozen)
            again = programs.first_state(inputs._replace(model=model), True, batch_size)
            fresh = again.replace(definitions=fresh.definitions)
    state = _carried_over(programs.trainer.objective, fresh, previous, same)
    return programs.placement.state(state, fresh.replace(schedule_starts=state.schedule_starts))


def _defined_as_before(programs: Programs, fresh: TrainState, previous: TrainState) -> set[str]:
    """Return the names of the parts that go on."""
    assert fresh.definitions is not None
    now = fresh.definitions
    then = previous.definitions or fresh.definitions
    identical = {name for name, part in now.objects.items() if then.objects.get(name) is part}
    digests = {*now.digests().items()}
    if then.batch not in (None, now.batch):  # a term's digest depends on the data's keys and shapes
        digests |= definitions_of(programs, fresh, then.batch, ("term/",)).digests().items()
    equal = {name for name, _ in digests & then.digests().items()}
    same = {
        name
        for name in identical | equal
        if same_layout(*(_arrays_of(name, state) for state in (previous, fresh)))
    }
    if "optimizer" not in same or not programs.compiled(_is_spent)(previous):
        return same
    if "optimizer" not in identical:  # whoever builds a schedule again does not mean a rate of 0
        return same - {"optimizer"}
    warn(
        "The optimizer goes on from state=, where its learning rate has fallen to 0 for good, so "
        "it will not change the parameters. To start the schedule again, build the optimizer anew, "
        "as in trainer.replace(optimizer=optax.adam(schedule))."
    )
    return same


def _is_spent(stages: Stages, state: TrainState) -> bool | jax.Array:
    return stages.solver.is_spent(state)


def _arrays_of(part: str, state: TrainState) -> PyTree:
    kind, _, name = part.partition("/")
    if kind in ("term", "teacher"):
        return name in state.terms and state.terms[name]._replace(frozen=None)
    if kind == "mu":
        return state.controllers.get(name)
    return state.opt_state if kind == "optimizer" else state.average


def _carried_over(
    objective: Objective, fresh: TrainState, previous: TrainState, same: set[str]
) -> TrainState:
    def kept(part: str) -> Any:
        old, new = _arrays_of(part, previous), _arrays_of(part, fresh)
        return conform(old, new, "The state") if part in same else new

    mus, controllers, starts = dict(fresh.mu), dict(fresh.controllers), {}
    for name in objective.terms:
        if f"mu/{name}" not in same:
            if previous.step and constant_weight(objective, name) is None:
                starts[name] = jnp.copy(previous.step)
            continue
        if name in previous.schedule_starts:
            starts[name] = previous.schedule_starts[name]
        if name in controllers:
            mus[name] = previous.mu[name].astype(mus[name].dtype)
            controllers[name] = kept(f"mu/{name}")
    terms = {}
    for name, own in fresh.terms.items():
        kind = "term" if name in objective.terms else "teacher"
        terms[name] = kept(f"{kind}/{name}")._replace(frozen=own.frozen)
    return dataclasses.replace(
        fresh,
        opt_state=kept("optimizer"),
        rate_scale=previous.rate_scale if "optimizer" in same else fresh.rate_scale,
        average=kept("average"),
        terms=terms,
        mu=mus,
        controllers=controllers,
        schedule_starts=starts,
    )


def definitions_of(
    programs: Programs, state: TrainState, sample: Batch, kinds: tuple[str, ...] = ("",)
) -> Definitions:
    """Return the definitions of those parts whose names begin with one of ``kinds``."""
    trainer, objective = programs.trainer, programs.trainer.objective
    parts: dict[str, Any] = {
        "optimizer": trainer.optimizer,
        "average": trainer.average,
        "mu/task": objective.task_weight,
    }
    parts |= {"preprocess": trainer.preprocess} if trainer.preprocess else {}
    parts |= {f"mu/{name}": rule for name, rule in objective.controllers.items()}
    parts |= {f"term/{n}": t for n, t in objective.terms.items() if t.init or t.init_params}
    parts |= {
        f"teacher/{name}": t.average for name, t in teachers_of(objective).items() if t.average
    }
    parts = {name: part for name, part in parts.items() if name.startswith(kinds)}
    shapes = shapes_of(state), shapes_of(sample, None if holds_whole(sample) else _ROWS)
    name = "definitions", kinds, jax.tree.structure(shapes), *jax.tree.leaves(shapes)
    compute = functools.partial(_digests, programs.stages, parts, *shapes)
    return Definitions(
        programs.cached_digests(name, compute), parts, shapes[1], trainer.model.rules.trainable
    )


def _digests(
    stages: Stages, parts: dict[str, Any], state: TrainState, batch: Batch
) -> dict[str, str]:
    """A part that cannot be traced here has no digest, and is known only as the same object."""
    digests = {}
    for part, definition in parts.items():
        kind, _, name = part.partition("/")
        with contextlib.suppress(Exception):
            if kind == "optimizer":
                digests[part] = digest_of(stages.solver.fingerprint, state.params, state.opt_state)
            elif kind == "preprocess":
                digests[part] = preprocess_digest(definition)
            elif kind == "term":
                results = functools.partial(_term_results, stages, name)
                digests[part] = digest_of(
                    results, state, jax.eval_shape(stages.batch, state, batch)[0]
                )
            elif isinstance(definition, Controller):
                digests[part] = _rule_digest(name, definition, state)
            elif callable(definition):
                digests[part] = digest_of(definition, state.step)
            else:
                digests[part] = repr(definition)
    return digests


def _term_results(stages: Stages, name: str, state: TrainState, batch: Batch) -> PyTree:
    """Trace a term apart from the model, the augmentation and the precision."""
    term = stages.loss.objective.terms[name]
    forward = dataclasses.replace(stages.loss.forward, precision=None)
    model = with_constant_outputs(live_model(stages.loss.model, state))
    ctx = forward(model, state, batch, state.key, train=True).of(name)
    results = [fn(ctx) for fn in (term.init, term.init_params, term.update, term.value) if fn]
    own = state.terms[name]
    solver = term.optimizer and OptaxSolver(term.optimizer)
    return results, solver and solver.fingerprint(own.params, own.opt_state)


def _rule_digest(name: str, rule: Controller, state: TrainState) -> str:
    def results(mu: jax.Array, memory: PyTree, step: jax.Array) -> PyTree:
        values = _StandIns(mu, ["task", name])
        signals = Signals(name, step, values, values, values.__getitem__, {name: rule})
        updates = [fn(mu, memory, signals) for fn in (rule.update, rule.periodic) if fn]
        resets = rule.resets_optimizer
        return rule.init(signals), updates, resets and resets(mu, 2 * mu)

    settings = {key: float(value) for key, value in rule.settings.items()}
    traced = rule.constant is not None or digest_of(
        results, state.mu[name], state.controllers[name].memory, state.step
    )
    return f"{traced} {rule.every} {settings}"


class _StandIns(dict[str, jax.Array]):
    """A traced value for every term, so that a rule's digest does not depend on which there are."""

    def __init__(self, like: jax.Array, names: list[str]) -> None:
        self._like = like
        super().__init__({name: self.__missing__(name) for name in names})

    def __missing__(self, name: str) -> jax.Array:
        return self._like * float(zlib.crc32(name.encode()) % 2**20)
