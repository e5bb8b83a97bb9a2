"""Notice when early stopping would choose by the task alone, which is only part of the problem."""

import functools
from collections.abc import Iterator

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import equations, needed_inputs, part_of
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.trial import Trial, term_values


def ignored_conditions(trial: Trial, stop: EarlyStopping | None) -> Iterator[Finding]:
    """Find terms that call the model on points of their own, as a boundary condition does.

    Such a term reads no ``x``, or the data has no targets that could hold the model in place.
    """
    if stop is None or stop.monitor is not None or "x" not in trial.batch:
        return
    for name in (name for name in trial.active if name != "task"):
        program = jax.make_jaxpr(functools.partial(_value, trial, name))(trial.batch["x"]).jaxpr
        calls_model = any(
            part_of(each) == "model" and f"[term/{name}]" in str(each.source_info.name_stack)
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
