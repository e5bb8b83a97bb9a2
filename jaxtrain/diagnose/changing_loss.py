"""Notice when a solver such as L-BFGS is given a loss that changes from step to step.

A line search alone is safe, since it sees one batch and one set of draws within a step. L-BFGS
also subtracts the gradients of successive steps, and takes all of the difference for curvature.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.terms.controller import is_held
from jaxtrain.data.draws import Draws
from jaxtrain.diagnose.findings import Finding
from jaxtrain.driver.plan import Plan


def changing_loss(plan: Plan) -> Iterator[Finding]:
    needs = plan.training.programs.stages.solver.needs(plan.start.state.opt_state)
    if needs.fixed_loss and (change := next(_changes(plan), None)):
        yield Finding(
            "warning",
            "changing_loss",
            None,
            f"{needs.name} compares the gradients of successive steps, so it needs the same loss "
            f"in each, and may stall or diverge here: {change}, or use an optimizer such as Adam.",
        )


def _changes(plan: Plan) -> Iterator[str]:
    """Yield each reason why the loss changes between steps, with its repair."""
    options, data, (state, *_), training, *_ = plan
    programs, feed, draws = training.programs, training.feed, training.draws
    objective, first = programs.trainer.objective, int(state.step)
    last = first + options.epochs * (feed.steps or 1) - 1

    def rows_of(step: jax.Array, state: TrainState, draws: Draws) -> Batch:
        return draws(programs.stages.loss.model, state.replace(step=step))[1]

    def varies(some: Draws) -> bool:
        if any(d.every > 1 and first // d.every == last // d.every for d in some.samplers.values()):
            return False
        return _reads_the_step(rows_of, state, some)

    if varies(Draws(feed.draw, {})):
        yield "the sampler draws other rows as training continues. Pass one draw as plain arrays"
    if options.balanced or options.reweight:
        yield "balanced= or reweight= changes the rows between steps. Leave that out"
    if programs.trainer.augment:
        yield "augment= changes the rows in every step. Leave it out"
    for name, source in draws.sources.items():
        if varies(Draws(None, {name: source})):
            yield f"the source {name!r} gives other rows in every step. Pass it as plain arrays"
    for name, controller in objective.controllers.items():
        if not is_held(controller):
            yield f"mu of {name!r} changes. Give it a number, such as float(state.mu[{name!r}])"
    for name, term in objective.terms.items():
        if term.update or term.optimizer:
            yield f"the term {name!r} changes its memory or its own parameters. Leave it out"

    def loss(step: jax.Array, state: TrainState, draws: Draws, rows: Batch) -> jax.Array:
        rows = rows | rows_of(state.step, state, draws)
        return programs.stages.preview(state.replace(step=step), rows).loss

    if _reads_the_step(loss, state, draws, data.example):
        yield (
            "the model or a term draws random numbers, as dropout does, or a term or task_weight "
            "depends on the step. Turn that off"
        )


def _reads_the_step(fn: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """``vmap`` refuses ``out_axes=None`` for just the results that depend on the mapped input."""
    mapped = jax.vmap(fn, (0, *[None] * len(arguments)), out_axes=None)
    try:
        jax.eval_shape(mapped, jax.ShapeDtypeStruct((2,), jnp.int32), *arguments)
    except (ValueError, NotImplementedError):  # the second is a host callback that was given it
        return True
    return False
