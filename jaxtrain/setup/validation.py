"""When, and on what, a run is validated."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.core.arguments import check_count, check_name
from jaxtrain.core.batch.rows import KNOWN_KEYS
from jaxtrain.data.feeds import is_arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Validation:
    """Validation data together with a schedule, to give to ``fit(valid=)``.

    You need it only to change the defaults, since ``fit`` validates on plain data after each epoch.

    Attributes:
        data: A data set, whose columns in the history begin with ``valid/``, or a dict of data
            sets, whose columns begin with their names.
        every_epochs: The number of epochs between validations. With None, the end of an epoch
            causes no validation. Epochs without one have NaN in these columns of the history.
        every_steps: If given, also validate at intervals of this many steps. Early stopping counts
            these validations too.
        before: Whether to also validate before the first step. Early stopping ignores that result.
        keep_predictions: Whether to put the model's raw outputs on each data set in
            ``result.predictions``, and in the ``on_epoch_end`` event of each validated epoch.
        batch_size: The number of rows to evaluate at once. The default is the training batch size.

    >>> valid = jt.Validation({"valid": data, "shifted": data}, every_epochs=2, before=True)
    >>> result = jt.fit(trainer, data, valid=valid, key=key, epochs=4, progress=False)
    >>> result.validations["epoch"]
    [0, 2, 4]
    """

    data: Any
    _: dataclasses.KW_ONLY
    every_epochs: int | None = 1
    every_steps: int | None = None
    before: bool = False
    keep_predictions: bool = False
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("every_epochs", "every_steps", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in validation_sets(self):
            check_name("validation set", name, ["train", "mu"])


def validation_sets(plan: Validation) -> dict[str, Any]:
    """Return the data sets by name."""
    data = plan.data
    if data is None:
        return {}
    is_named = isinstance(data, Mapping) and not data.keys() & set(KNOWN_KEYS)
    if is_named and all(isinstance(v, Mapping | tuple) or not is_arrays(v) for v in data.values()):
        return dict(data)
    return {"valid": data}


def validation_title(name: str) -> str:
    return "the validation data" if name == "valid" else f"the validation set {name!r}"
