"""Check a call of ``fit`` and put its pieces together, ready to run."""

import contextlib
import dataclasses
import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.batch import Batch, row_count
from jaxtrain.core.checks import DataError
from jaxtrain.core.columns import Columns
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.data.feeds import Feed, open_feed
from jaxtrain.data.hosts import checksum
from jaxtrain.data.site import Site
from jaxtrain.data.sources import Supply, as_supplies
from jaxtrain.driver import events, setup
from jaxtrain.driver.checkpoints import Checkpoints
from jaxtrain.driver.gradient_log import GradientLog
from jaxtrain.driver.interludes import Interlude, PassMetrics
from jaxtrain.driver.loop import Limits, Loop
from jaxtrain.driver.options import Options
from jaxtrain.driver.position import Position
from jaxtrain.driver.progress import Progress
from jaxtrain.driver.result import Result
from jaxtrain.driver.reweigher import Reweigher
from jaxtrain.driver.selection import Selection
from jaxtrain.driver.training import Training
from jaxtrain.driver.validation import Validator, place_of
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.journal import Row

_CALL_ALIKE = (
    "Call fit alike in every process. Only the first writes run_dir, and calls a "
    "jt.Callback(writes=True)."
)


def run(
    trainer: Trainer,
    train: Any,
    options: Options,
    site: Site,
    interrupt: threading.Event,
    interludes: Sequence[Interlude] = (),
) -> Result:
    began = time.perf_counter()
    with site.hosts.failing_together(), contextlib.ExitStack() as stack:
        options.check_for(train)
        call = _Call(trainer.variant(placement=site.placement), options, site, stack)
        callbacks, interludes = events.by_name(options.callbacks), call.interludes(interludes)
        sets, more = list(options.valid.sets), [c for part in interludes for c in part.columns]
        columns = setup.columns_of(trainer, sets, more)
        selection = Selection.of(options.stop, columns["history"], sets)

        feed = call.training_feed(train)
        facts = setup.facts_of(trainer, options, feed, selection, interludes)
        checkpoints = call.checkpoints(facts)
        position = checkpoints.position if checkpoints else Position()
        state, example, supplies = call.first_state(feed, position)
        validator = call.validator(feed, state, example, supplies)
        supplies = {name: each.ready(options.key, name, site) for name, each in supplies.items()}
        training = Training(call.trainer, state, supplies, example, feed)

        tables: dict[str, list[Row]] = {name: [] for name in columns}
        saved = None
        if checkpoints:
            checkpoints.require(setup.facts_of_data(feed, example))
            model = trainer.model_at(state)
            state, selection, tables, saved = checkpoints.restore(state, selection, model)
        # state.step is an int32, so a run ends before it would wrap around.
        steps = MAX_COUNT - int(state.step) + position.steps
        steps = steps if options.max_steps is None else min(options.max_steps, steps)
        deadline = math.inf if options.max_seconds is None else began + options.max_seconds
        progress = Progress(
            options.progress and site.hosts.leads, options.epochs, options.max_steps
        )
        loop = Loop(
            state=state,
            position=position,
            selection=selection,
            tables=tables,
            columns=columns,
            training=training,
            feed=feed,
            validator=validator,
            callbacks=callbacks,
            interludes=interludes,
            checkpoints=checkpoints,
            progress=stack.enter_context(contextlib.closing(progress)),
            limits=Limits(options.epochs, steps, deadline, interrupt),
            setup=facts | {"the step of state=": call.previous and int(call.previous.step)},
        )
        for interlude in interludes:
            interlude.begin(loop, saved.under(f"interludes/{interlude.name}") if saved else {})
        del saved, state  # or they would be held for the whole run
        return loop.run()


@dataclasses.dataclass
class _Call:
    trainer: Trainer
    options: Options
    site: Site
    stack: contextlib.ExitStack

    def __post_init__(self) -> None:
        start = self.options.state or self.trainer.model
        if self.site.hosts.size > 1:
            require = self.site.hosts.require_same
            require(self.options.schedule(), _CALL_ALIKE)
            repair = "Build the model from the same key in every process."
            require({"the parameters' checksum": checksum(start.params)}, repair)
        self.previous = self.site.placement.state(self.options.state)
        self.stack.enter_context(self.site.placement.active())
        if self.options.max_rows is not None:
            self.stack.enter_context(_rows_of_a_sample())

    def interludes(self, given: Sequence[Interlude]) -> list[Interlude]:
        """Gradients come first: they are of the steps just taken, on the rows as they were."""
        gradients, rule = self.options.gradients, self.options.reweight
        log = [GradientLog(self.trainer, gradients)] if gradients else []
        return [*log, *given, *([Reweigher(rule)] if rule else []), PassMetrics()]

    def training_feed(self, train: Any) -> Feed:
        options = self.options
        columns = (options.state or self.trainer.model).columns
        order = {"key": options.key if options.shuffle else None, "balanced": options.balanced}
        return self._opened(train, setup.TRAINING, options.batch_size, columns, **order)

    def checkpoints(self, facts: dict[str, Any]) -> Checkpoints | None:
        options, hosts = self.options, self.site.hosts
        hosts.require_same(facts, _CALL_ALIKE)
        if options.run_dir is None:
            return None
        directory = RunDirectory(options.run_dir)
        if hosts.leads:
            self.stack.enter_context(directory.locked())
        seconds = math.inf if options.checkpoint_seconds is None else options.checkpoint_seconds
        checkpoints = Checkpoints(directory, self.site, facts, options.checkpoint_every, seconds)
        if self.previous is not None or not checkpoints.resumed:  # else state= would be ignored
            checkpoints.require({"the step of state=": self.previous and int(self.previous.step)})
        return checkpoints

    def first_state(
        self, feed: Feed, position: Position
    ) -> tuple[TrainState, Batch, dict[str, Supply]]:
        trainer, options = self.trainer, self.options
        supplies = as_supplies(options.sources, trainer.objective.sources, self.site)
        rows = {name: supply.whole() for name, supply in supplies.items()}
        state, example = setup.first_state(
            trainer, options.key, feed, rows, position, self.previous, options.mean_weight
        )
        return state.replace(columns=feed.columns), example, supplies

    def validator(
        self, feed: Feed, state: TrainState, example: Batch, supplies: dict[str, Supply]
    ) -> Validator:
        plan = self.options.valid
        size = plan.batch_size or (self.options.batch_size if feed.rows else row_count(example))
        feeds = {
            name: self._opened(data, place_of(name), size, feed.columns)
            for name, data in plan.sets.items()
        }
        rows = {name: supply.for_evaluation() for name, supply in supplies.items()}
        validator = Validator(plan, feeds, self.trainer, state, rows)
        for name, keys in validator.keys.items():
            for key in sorted({"exposure", "offset"} & (keys ^ example.keys())):
                warnings.warn(
                    f"Only one of the training data and {place_of(name)} has {key!r}, so their "
                    f"losses do not compare. Give it to both.",
                    stacklevel=1,
                )
        return validator

    def _opened(
        self, data: Any, place: str, size: int | None, columns: Columns, **order: Any
    ) -> Feed:
        feed = open_feed(
            *(data, place, size, columns, self.site),
            missing_targets=self.trainer.objective.missing_targets,
            max_rows=self.options.max_rows,
            on_device=self.options.keep_on_device,
            **order,
        )
        return self.stack.enter_context(contextlib.closing(feed))


@contextlib.contextmanager
def _rows_of_a_sample() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise error.moved(error.row, f"the sample that max_rows took of {error.place}") from None
