"""The first phase of a run: open its data sets, and check what needs no model."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.batch.checks import TRAINING
from jaxtrain.core.batch.frames import Columns, require_columns
from jaxtrain.core.batch.rows import Batch, take
from jaxtrain.core.closures import contents_of
from jaxtrain.core.keys import as_key
from jaxtrain.core.model import Model, Preprocess, all_params, complement, with_masters
from jaxtrain.core.pytrees import Scalar, conform, widen
from jaxtrain.core.state import TrainState
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.data.feed import MAX_UNSIZED_BATCHES, Feed, FeedRequest
from jaxtrain.data.feeds import feed_kind, open_feed
from jaxtrain.data.position import START, Position
from jaxtrain.data.sources import OpenSource, open_sources
from jaxtrain.devices.runtime import Runtime
from jaxtrain.reweighting import Reweighting
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.validation import Validation, validation_sets, validation_title

_BUDGETED_BATCHES = 10_000  # a limit on steps or time suggests an endless stream, so give up sooner


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SetupOptions:
    """The options of ``fit`` that the first two phases read. Its docstring says what they mean."""

    key: jax.Array
    batch_size: int | None = None
    valid: Any = None
    sources: Mapping[str, Any] | None = None
    shuffle: bool = True
    balanced: bool = False
    reweight: Reweighting | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    max_rows: int | None = None
    state: TrainState | None = None
    mean_weight: Scalar | None = None
    keep_on_device: bool | None = None

    def __post_init__(self) -> None:
        vars(self)["key"] = as_key(self.key)
        if not isinstance(self.valid, Validation):
            vars(self)["valid"] = Validation(self.valid)
        for name, least in {"max_steps": 0, "max_rows": 1}.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.max_seconds not in (None, math.inf):
            check_number("max_seconds", self.max_seconds, 0)
        if self.mean_weight is not None:
            check_number("mean_weight", self.mean_weight, 1e-30)
        if not isinstance(self.state, TrainState | None):
            raise TypeError(
                f"state must be a train state such as result.state, not a "
                f"{type(self.state).__name__}. To continue from a model, use "
                f"trainer.replace(model=result.model)."
            )
        if not isinstance(self.reweight, Reweighting | None):
            raise TypeError(
                "reweight must come from jt.reweighting. Wrap a function of your own as "
                "jt.reweighting.by_function(lambda ctx, factors: ...)."
            )
        if self.balanced and not self.shuffle:
            raise ValueError("balanced=True samples rows, so it needs arrays and shuffle=True.")


class Datasets(NamedTuple):
    train: Feed
    valid: dict[str, Feed]
    sources: dict[str, OpenSource]
    example: Batch  # one training batch
    first_batch_size: int  # of the run, even if its stream is resumed at another batch

    @property
    def feeds(self) -> dict[str, Feed]:
        """The training data and the validation sets, by their names in a run's record."""
        return {"train": self.train} | {f"valid/{name}": feed for name, feed in self.valid.items()}


def open_data(
    programs: Programs,
    data: Any,
    options: SetupOptions,
    runtime: Runtime,
    stack: contextlib.ExitStack,
    position: Position = START,
) -> Datasets:
    """Open the training data, and then the sources and validation sets, which must match it."""
    for name, message in feed_kind(data).unsupported.items():
        if getattr(options, name) != getattr(SetupOptions, name):
            raise ValueError(message)

    def opened(data: Any, title: str, columns: Columns, **how: Any) -> Feed:
        how |= {"max_rows": options.max_rows, "on_device": options.keep_on_device}
        request = FeedRequest(title, runtime, columns, programs.scorers.keys_allowing_nan(), **how)
        return stack.enter_context(open_feed(data, request))

    model = continued_model(programs, options.state)
    earlier = options.state and options.state.definitions
    kind, epochs = earlier.epochs if earlier else ("", 0)
    is_budgeted = options.max_steps is not None or options.max_seconds is not None
    train = opened(
        data,
        TRAINING,
        model.columns,
        batch_size=options.batch_size,
        key=options.key if options.shuffle else None,
        balanced=options.balanced,
        position=position,
        first_epoch=epochs if kind == type(data).__qualname__ else 0,
        most_batches=_BUDGETED_BATCHES if is_budgeted else MAX_UNSIZED_BATCHES,
        drawer=programs.drawer(model),
        is_training=True,
    )
    with train.preview() as (rows, size):
        example = take(rows, slice(size))
    size = position.first_batch_size or size
    if (preprocess := programs.trainer.preprocess) and not programs.trainer.prepare:
        for key, names in preprocess.columns:  # prepare may rearrange them
            own = dict(train.columns).get(key, ())
            require_columns(key, own, names, "the preprocessing's values")
            train.columns += () if own else ((key, names),)
    sources = open_sources(options.sources, programs.scorers.sources, runtime, train.columns)
    valid: dict[str, Feed] = {}
    columns = train.columns  # where the training data names none, the first set that does counts
    for name, own in validation_sets(options.valid).items():
        valid[name] = opened(
            own,
            validation_title(name),
            columns,
            batch_size=options.valid.batch_size or (options.batch_size if train.rows else size),
            key=evaluation_order_key(programs.scorers),
            name=name if valid else None,
        )
        columns = valid[name].columns
    return Datasets(train, valid, sources, example, size)


def continued_model(programs: Programs, previous: TrainState | None) -> Model:
    """Return the trainer's model on its devices, with the values of ``previous``, if any."""
    model = programs.placed(programs.stages.loss.model)
    if previous is None:
        return model
    own, then = programs.trainer.preprocess, previous.definitions
    if own and then and then.objects.get("preprocess") is not own:
        is_other = then.digests().get("preprocess") not in (None, preprocess_digest(own))
    else:
        is_other = model.preprocess_fn is None
    if problem := model.rules.trainable_mismatch(then and then.trainable):
        raise ValueError(problem)
    is_dropped = then and "preprocess" in then.digests() and model.preprocess_fn is None
    if is_dropped or (previous.statistics and is_other):
        raise ValueError(
            "This state was trained with preprocess=, and this trainer has none or another. Pass "
            "the same preprocess=, or build the trainer from result.model, which carries it."
        )
    model = with_masters(model, widen(model.params))
    whole = conform(all_params(previous), all_params(model), "state.params, against the model,")
    is_split = model.frozen is not None
    like = model.replace(statistics=previous.statistics, columns=previous.columns)
    continued = like.replace(
        params=complement(model.frozen, whole) if is_split else whole,
        frozen=complement(model.params, whole) if is_split else None,
        state=conform(previous.model_state, model.state, "state.model_state"),
    )
    return programs.placement.state(continued, like)


def preprocess_digest(preprocess: Preprocess) -> str:
    """Tell one way of fitting statistics from another, by its Python code and its constants."""
    fitting = {"init": preprocess.init, "init_batches": preprocess.init_batches}
    return str(sorted(contents_of(fitting).checksums.values()))


def evaluation_order_key(scorers: Scorers) -> jax.Array | None:
    """Shuffle for what compares groups: rows stored by group would never meet in a batch."""
    return jax.random.key(0) if any(each.groups for each in scorers.all.values()) else None
