"""What ``fit`` and ``check`` both work out about a call before it takes a step."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtrain.driver.callbacks.events import by_name
from jaxtrain.driver.evaluation.evaluator import measured_columns
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.evaluation.validation import Validator
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.history import TableColumns
from jaxtrain.driver.options import Options
from jaxtrain.driver.stepping.training import Training, can_skip
from jaxtrain.setup.datasets import Datasets
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.start import Start, build_state, check_training_run


class Plan(NamedTuple):
    """A call whose data is open, whose first state is built, and whose steps are traced."""

    options: Options
    data: Datasets
    start: Start
    training: Training
    stopper: Stopper
    extensions: Sequence[Extension]
    columns: TableColumns
    validator: Validator


def plan_run(
    programs: Programs,
    data: Datasets,
    options: Options,
    stopper: Stopper,
    extensions: Sequence[Extension],
) -> Plan:
    """Build the first state, and refuse a call that would not train as it should."""
    start = build_state(programs, data, options)
    watched = [each.traits.monitor for each in by_name(options.callbacks).values()]
    monitors = [stopper.monitor, options.stop.monitor if options.stop else None, *watched]
    check_training_run(programs, data, start, monitors)
    training = Training.of(programs, data, start, options)
    feeds = [*data.valid.values(), data.train]
    scores = measured_columns(programs, training.layout, start.state, feeds)
    valid = [f"{prefix}/{name}" for prefix in data.valid for name in scores]
    history = (
        *("epoch", "step", "seconds", "train_seconds"),
        *(["skipped"] if can_skip(programs.trainer) else []),
        *(f"train/{name}" for name in ["loss", *scores]),
        *valid,
        *(f"mu/{name}" for name in programs.trainer.objective.controllers),
        *(column for extension in extensions for column in extension.columns),
        *stopper.columns,
        *training.layout.names("optimizer"),
    )
    if len(set(history)) < len(history):
        raise ValueError(
            f"Two of the columns {history} coincide. Take '/' out of the names of the validation "
            f"sets, or rename the solver's columns."
        )
    stopper.check(history)
    columns = {"history": history, "validations": ("epoch", "step", *valid, *stopper.columns)}
    last_epoch = options.last_epoch(data.train.steps) if options.validates_last_epoch else None
    validator = Validator(options.valid, data, programs, start, last_epoch)
    return Plan(options, data, start, training, stopper, extensions, columns, validator)
