"""Give each member of a cross-validation its fold's rows, to train and to validate on."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain.core.arguments import check_count
from jaxtrain.core.batch.checks import TRAINING, DataError, relocated
from jaxtrain.core.batch.convert import as_batch, as_mapping
from jaxtrain.core.batch.frames import check_categories, matching_columns, naming_columns
from jaxtrain.core.batch.rows import Batch, sample, take
from jaxtrain.core.pytrees import total_bytes
from jaxtrain.data.feeds import is_arrays
from jaxtrain.devices.placement import Placement
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver.options import Options
from jaxtrain.driver.stepping.nonfinite import NonFiniteError
from jaxtrain.setup.datasets import open_data
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.start import build_state
from jaxtrain.setup.unread import Readers
from jaxtrain.setup.validation import validation_sets, validation_title
from jaxtrain.store.files import locate
from jaxtrain.study import manifest
from jaxtrain.study.inner import reads_validation, with_inner_rows
from jaxtrain.study.splits import as_splits, cuts_a_group, label_codes
from jaxtrain.trainer import Trainer

_TITLES = {"train": TRAINING} | {name: validation_title(name) for name in ("valid", "inner")}
_PADDED_BYTES = 2**28  # for larger data, a second compilation is not worth saving
_STACKED_BYTES = 2**26


@dataclasses.dataclass(frozen=True, eq=False)
class _Copy:
    """One fold's rows, on the host by set and on a device by place."""

    sets: dict[str, Batch]
    residents: dict[str, Batch]


class Folds:
    """The members that are running on a fold share one copy of its rows, freed with the last."""

    def __init__(self, data: Any, folds: Any, inner: Any, options: Options) -> None:
        if not is_arrays(data):
            raise TypeError(
                f"folds= divides rows that are held in arrays, and a {type(data).__name__} has no "
                f"fixed rows to divide. Pass arrays or frames, as (x, y) or a dict, or leave out "
                f"folds= and pass valid=."
            )
        for name in sorted(validation_sets(options.valid).keys() & {"valid", "inner"}):
            raise ValueError(
                f"With folds=, the validation set {name!r} comes from the folds. Leave out valid=, "
                f"or give those rows another name, as in valid={{'test': rows}}."
            )
        if options.batch_size is not None:
            check_count("batch_size", options.batch_size, most=2**63)
        self._given, self._options = as_mapping(data), options
        self.rows = jax.tree.map(np.asanyarray, as_batch(self._given))
        check_categories(self._given)
        self.splits = as_splits(folds, self._given, self.rows, options.key)
        directory = locate(options.run_dir) if options.run_dir else None
        is_old = bool(directory and manifest.format_of(directory) == 2)
        if inner or (inner is None and not is_old and reads_validation(options.stop)):
            self.splits = with_inner_rows(self.splits, inner, folds, self.rows, options.key, is_old)
        self._bytes = total_bytes(self.rows)
        self._copies: Any = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def may_stack(self, members: int) -> bool:
        """Whether ``vmap`` may run different folds at once, which copies rows for each member."""
        return members * self._bytes <= _STACKED_BYTES and not validation_sets(self._options.valid)

    def with_columns(self, trainer: Trainer) -> Trainer:
        """Members get plain arrays, so their model has to be told the frames' column names."""
        columns = matching_columns(self._given, trainer.model.columns)
        return trainer.replace(model=trainer.model.replace(columns=columns))

    def refuse_cut_groups(self, trainers: Iterable[Trainer]) -> None:
        """Groups that no trainer reads can only be meant for the folds, which a count ignores."""
        groups = label_codes(self.rows.get("group"))
        if groups is None or not any(cuts_a_group(split, groups) for split in self.splits):
            return
        if not (self._options.balanced or any(map(self._reads_groups, trainers))):
            count = len(self.splits)
            raise ValueError(
                f"folds={count} deals rows at random, so each fold would be scored on groups that "
                f"it trained on, and nothing else reads the data's 'group'. To keep each group on "
                f"one side, pass scikit-learn's folds=GroupKFold({count}). If groups do not "
                f"matter, leave that key out."
            )

    def _reads_groups(self, trainer: Trainer) -> bool:
        programs, options = Programs(trainer, Placement()), self._options
        with contextlib.ExitStack() as stack, naming_columns(self._given, "the data"):
            data = open_data(programs, self._given, options, Runtime(), stack)
            state, checks, sources, _ = build_state(programs, data, options)
            batch = data.example | {n: sample(s.checked_rows()) for n, s in sources.items()}
            return Readers(programs, checks, state, batch, options.reweight).is_looked_up("group")

    @contextlib.contextmanager
    def opened(
        self, fold: int, options: Options, runtime: Runtime
    ) -> Iterator[tuple[Batch, Options, Runtime]]:
        """The training rows, the options and the runtime of a member."""
        with self._lock:
            if (copy := self._copies.get((fold, runtime.placement))) is None:
                copy = self._copies[fold, runtime.placement] = self._copied(fold, runtime)
        sets = dict(copy.sets)
        train = sets.pop("train")
        valid = dataclasses.replace(options.valid, data=sets | validation_sets(options.valid))
        with naming_columns(self._given, "the data"), self._numbering_all_rows(fold):
            runtime = dataclasses.replace(runtime, residents=copy.residents)
            yield train, dataclasses.replace(options, valid=valid), runtime

    def _copied(self, fold: int, runtime: Runtime) -> _Copy:
        """On the device, arrays are padded to whole batches with rows that no batch draws.

        So folds that differ by a row have one shape, and share the compiled loop over full batches.
        """
        options, copy = self._options, _Copy({}, {})
        pads = options.keep_on_device is not False and options.max_rows is None
        for name, numbers in self.splits[fold].rows().items():
            size = (name != "train" and options.valid.batch_size) or options.batch_size
            if pads and self._bytes <= _PADDED_BYTES and size and size < len(numbers):
                padded = self._taken(np.resize(numbers, (len(numbers) // size + 1) * size))
                copy.residents[_TITLES[name]] = runtime.placement.replicated(padded)
                copy.sets[name] = take(padded, slice(len(numbers)))
            else:
                copy.sets[name] = self._taken(numbers)
        return copy

    def _taken(self, numbers: np.ndarray) -> Batch:
        return jax.tree.map(lambda array: np.asarray(array)[numbers], self.rows)

    @contextlib.contextmanager
    def _numbering_all_rows(self, fold: int) -> Iterator[None]:
        """Name a bad value by its row in the caller's data, and not by its place in a fold."""
        try:
            yield
        except DataError as error:
            for name, numbers in self.splits[fold].rows().items():
                if error.place == _TITLES[name]:
                    raise relocated(error, int(numbers[error.row]), "the data") from None
            raise
        except NonFiniteError as error:
            is_own = error.rows and error.term not in error.result.setup["sources"]
            if is_own and self._options.max_rows is None:
                error.rows = self.splits[fold].rows()["train"][error.rows].tolist()
                error.args = (
                    f"{error} It counts rows within the fold; in the data they are {error.rows}.",
                )
            raise
