"""Findings about what each term depends on and can train, read from the traced program."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import equations, needed_inputs, scope_of, uses
from jaxtrain.core.pytrees import PyTree, conform, named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.trial import Trial, term_values

Reach = dict[str, set[str]]  # the paths of parameters, by term

_MOST_UPDATES = 256
_MAGNIFIED = 1e6  # a rate_scale at which no update is lost in the rounding of its parameter


def backward_programs(trial: Trial) -> dict[str, Any]:
    stages = trial.programs.stages

    def backward(name: str, cotangent: jax.Array, state: TrainState, batch: Batch) -> PyTree:
        value, pull_back = jax.vjp(
            lambda params: term_values(stages, state, batch, params)[name], state.params
        )
        return pull_back(cotangent.astype(value.dtype))

    trace = jax.make_jaxpr(backward, static_argnums=0)
    return {n: trace(n, jnp.ones(()), trial.state, trial.batch).jaxpr for n in trial.active}


def reach(trial: Trial, programs: dict[str, Any]) -> Reach:
    """Return the parameters that each term's cotangent reaches in its backward program."""
    paths, moved = list(named_leaves(trial.state.params)), {}
    for name, program in programs.items():
        met = {id(program.invars[0])}
        for equation in program.eqns:
            if any(id(variable) in met for variable in equation.invars):
                met.update(map(id, equation.outvars))
        moved[name] = {p for p, out in zip(paths, program.outvars, strict=True) if id(out) in met}
    return moved


def without_a_path(trial: Trial, reached: Reach) -> Iterator[Finding]:
    for name, paths in reached.items():
        term = trial.objective.terms[name]
        if not (paths or term.veto or term.optimizer) and jax.tree.leaves(trial.state.params):
            yield Finding(
                "error",
                "no_path",
                name,
                f"The term {name!r} has no differentiable path to the parameters, so it trains "
                f"nothing. Compute it from ctx.output, ctx.features or ctx.params, not from a "
                f"captured model, and without argmax, round, a comparison or stop_gradient. If you "
                f"only want to log it, make it a metric.",
            )


def untrained(trial: Trial, reached: Reach) -> Iterator[Finding]:
    paths, trained = list(named_leaves(trial.state.params)), set().union(*reached.values())
    if trained and (idle := [path for path in paths if path not in trained]):
        yield Finding(
            "warning",
            "untrained",
            None,
            f"No term's gradient reaches the parameters {_some(idle)}. Use them in the forward "
            f"pass, outside stop_gradient, or remove them.",
        )
    if trial.programs.stages.solver.needs(trial.state.opt_state).true_gradient:
        return  # it chooses its own steps, so it has no rate that could be 0
    moved = trial.programs.compiled(_moved)(trial.nudged, trial.batch)
    if held := [path for path in paths if path in trained and not moved[path]]:
        yield Finding(
            "warning",
            "untrained",
            None,
            f"The parameters {_some(held)} get no update. Unless you froze them, look at the "
            f"optimizer's mask and learning rate, and look for a layer whose units are all "
            f"inactive.",
        )


def slow_pooling(programs: dict[str, Any]) -> Iterator[Finding]:
    if jax.default_backend() == "cpu" and any(
        uses(program, jax.lax.select_and_scatter_add_p) for program in programs.values()
    ):
        yield Finding(
            "note",
            "slow_pooling",
            None,
            "The model pools by reduce_window, as max_pool does, whose gradient is slow on a CPU. "
            "Where windows do not overlap and x is [rows, height, width, channels], "
            "jt.max_pool(x, 2) gives the same values and gradients several times faster.",
        )


def _moved(stages: Stages, state: TrainState, batch: Batch) -> dict[str, jax.Array]:
    """Whether each parameter moves within some updates, since a rate may warm up from 0."""

    def total(params: PyTree) -> jax.Array:
        return jnp.asarray(sum(term_values(stages, state, batch, params).values()))

    value, grads = jax.value_and_grad(total)(state.params)
    step = stages.step(state, batch)

    def update(carry: PyTree) -> PyTree:
        count, opt_state, moved = carry
        far = state.replace(opt_state=opt_state, rate_scale=_MAGNIFIED)
        params, new = stages.solver.step(step._replace(state=far), grads, value)
        changes = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.any(a != b), params, state.params))
        moved = moved | jnp.array(changes, bool)
        return count + 1, conform(new, opt_state, "The optimizer's state"), moved

    paths = list(named_leaves(state.params))
    _, _, moved = jax.lax.while_loop(
        lambda carry: carry[0] < jnp.where(carry[2].any(), 4, _MOST_UPDATES),
        update,
        (0, state.opt_state, jnp.zeros(len(paths), bool)),
    )
    return dict(zip(paths, moved, strict=True))


def _some(paths: list[str]) -> str:
    shown = ", ".join(repr(path or "params") for path in paths[:6])
    return shown + f" and {len(paths) - 6} more" * (len(paths) > 6)


def ignored_conditions(trial: Trial, stop: EarlyStopping | None) -> Iterator[Finding]:
    """Find terms that call the model on points of their own, as a boundary condition does.

    Such a term reads no ``x``, or the data has no targets that could hold the model in place.
    """
    if stop is None or stop.monitor is not None or "x" not in trial.batch:
        return
    for name in (name for name in trial.active if name != "task"):
        program = jax.make_jaxpr(functools.partial(_value, trial, name))(trial.batch["x"]).jaxpr
        calls_model = any(
            scope_of(each) == "model" and f"[term/{name}]" in str(each.source_info.name_stack)
            for each in equations(program)
        )
        if calls_model and not ("y" in trial.batch and any(needed_inputs(program))):
            yield Finding(
                "warning",
                "monitor",
                name,
                f"The term {name!r} runs the model on inputs of its own, but early stopping "
                f"watches only the task, so it may choose a model that ignores that term. Give "
                f"EarlyStopping a monitor, such as 'valid/task' if that is what counts, or lambda "
                f"logs: logs['train/task'] + logs['train/{name}'], with mode='min'.",
            )


def _value(trial: Trial, name: str, x: PyTree) -> jax.Array:
    batch: Batch = trial.batch | {"x": x}
    return term_values(trial.programs.stages, trial.state, batch, trial.state.params)[name]
