"""Compare a call with the record of the run that it would resume."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jaxtrain.core.batch.checks import TRAINING
from jaxtrain.core.digests import WHOLE
from jaxtrain.data.feed import Feed, differing_keys
from jaxtrain.data.sources import source_title
from jaxtrain.driver.resuming.experiment import Experiment, changed_libraries, dependencies_changed

_NEVER = {
    "terms",
    "sources",
    "average",
    "preprocess",
    "frozen_checksum",
    "start_step",
    "trainable",
    "extensions",
    "columns",
    "data_shapes",
}
_BETWEEN_EPOCHS = {"key", "rows", "batch_size", "feed", "shuffle", "balanced", "metrics"}
_WORDS = {
    "rows": "the row count",
    "feed": "the sampler's steps and every",
    "source_feeds": "every of the sources",
    "extensions": "reweight or the trees",
    "frozen_checksum": "the frozen parameters' checksum",
    "validation_sets": "the validation sets",
    "start_step": "the step of state=",
    "monitor": "the monitor of stop=",
    "data_shapes": "the data shapes",
    "params": "the model's starting parameters",
    "model_state": "the model's starting state",
    "opt_state": "the optimizer's starting state",
    "statistics": "the fitted preprocessing",
    "state": "the rate_scale, the weights, the memories or the average in state=",
    "inits": "the init of a term, of a rule for mu or of preprocess",
    "stop.monitor_probe": "what stop.monitor gives for made-up logs",
    "has_mean_weight": "whether mean_weight= is given",
    "step": "the step",
    "model": "the model",
    "optimizer": "the optimizer or the average",
    "evaluation": "what evaluation computes",
    "sampler": "the sampler",
    "source": "a source",
}


class Difference(NamedTuple):
    """One way in which a call differs from a saved run.

    Attributes:
        kind: The part of the record, such as ``"given"``, and ``name`` the entry within it.
        applies: When the change could take effect, if the user allows it.
        key: For a difference in the data, the key of the batch whose values differ, if known.
        is_certain: Whether it is shown to differ. If not, it just cannot be shown to be the same.
        steers: Whether it is a callback that changes runs. That counts as a change even if it is
            not certain that the run would have gone otherwise until now.
    """

    kind: str
    name: str
    text: str
    applies: Literal["at once", "between epochs", "never"] = "at once"
    key: str | None = None
    is_certain: bool = True
    steers: bool = False

    @property
    def keeps_scores(self) -> bool:
        """Whether the monitored values from before it can be compared with those after it."""
        is_about_steps = self.name.startswith(("optimizer", "opt_state", "stop."))
        return self.kind == "callbacks" or (is_about_steps and self.name != "stop.monitor_probe")


def differences(
    then: Experiment, now: Experiment, feeds: Mapping[str, Feed], acted: Collection[str]
) -> list[Difference]:
    """``acted`` names the callbacks that have changed the saved run's state, or stopped it."""
    diffs = list(_in_setup(then["setup"], now["setup"]))
    diffs += _in_data(then.get("data", {}), now["data"], feeds)
    diffs += _in_callbacks(then, now, acted)
    for kind in ("settings", "given", "start"):
        for name, old in then.get(kind, {}).items():
            new = now[kind].get(name, old)
            if not _is_same(name, old, new):
                shows_values = kind == "settings" or isinstance(new, float)
                text = _described(name, *[old, new] * shows_values)
                is_certain = kind != "start" or not dependencies_changed(then, now)
                diffs.append(Difference(kind, name, text, is_certain=is_certain))
    # Leave out what merely follows from another change.
    if not any(each.kind == "setup" or each.name.startswith("keys/") for each in diffs):
        diffs += _in_code(then, now)
    diffs += _in_functions(then, now)
    causes = {each.kind for each in diffs} | {each.name for each in diffs}
    follows = {"statistics": {"data"}, "opt_state": {"code", "given", "params"}}
    follows |= {"state": {"params"}, "inits": {"given", "statistics", "opt_state"}}
    return [each for each in diffs if not follows.get(each.name, set()) & causes]


def later_differences(then: Experiment, feeds: Mapping[str, Feed]) -> list[Difference]:
    """Return the streams that differ beyond their first batches. This reads each of them."""
    return [
        Difference("data", name, f"the later batches of {feeds[name].title}")
        for name, stored in then.get("passes", {}).items()
        if name in feeds and not feeds[name].matches_pass_sum(stored)
    ]


def _in_setup(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Difference]:
    for name in [name for name in now if name in then and name not in ("data_keys", "row_keys")]:
        old, new = then[name], now[name]
        if name in ("data_shapes", "source_feeds"):  # keys may come and go
            old, new = ({key: each[key] for key in old if key in new} for each in (old, new))
        if name in ("mode", "smoothing") and None in (old, new):
            continue  # stop= has come or gone, which the monitor shows
        if old != new and (name != "columns" or (old and new)):
            applies: Any = "between epochs" if name in _BETWEEN_EPOCHS else "at once"
            applies = "never" if name in _NEVER else applies
            yield Difference("setup", name, _described(name, old, new), applies)
    if then["data_keys"] != now["data_keys"]:
        yield Difference("data", "keys/train", f"the keys of {TRAINING}")


def _in_data(
    then: Mapping[str, Any], now: Mapping[str, Any], feeds: Mapping[str, Feed]
) -> Iterator[Difference]:
    for name, fingerprint in now.items():
        kind, _, own = name.partition("/")
        other = source_title(own) if kind == "source" else f"the tables of the {own}"
        title = feeds[name].title if name in feeds else other
        old, new = then.get(name, {}).get("checksums"), fingerprint.get("checksums")
        if old is not None and new is not None:
            keys: list[str] | None = differing_keys(old, new)
            if old.keys() != new.keys() and name != "train":
                yield Difference("data", f"keys/{name}", f"the keys of {title}")
            keys = [key for key in keys or () if key in old and key in new]
        else:
            keys = feeds[name].changes_since(then[name]) if name in then and name in feeds else None
        lengths, shapes = (
            [each.get(field) for each in (then.get(name, {}), fingerprint)]
            for field in ("length", "shapes")
        )
        if keys == [] and all(lengths) and lengths[0] != lengths[1]:
            yield Difference("data", name, _described(f"the length of {title}", *lengths))
        elif keys == [] and all(shapes) and shapes[0] != shapes[1]:
            yield Difference("data", name, f"the shapes of the batches of {title}")
        if keys is None and new != {}:
            yield Difference("data", name, f"the rows of {title}", is_certain=False)
        yield from (Difference("data", name, f"{key!r} in {title}", key=key) for key in keys or ())


def _in_callbacks(
    then: Experiment, now: Experiment, acted: Collection[str]
) -> Iterator[Difference]:
    """Yield the callbacks that differ. One that is removed before it has acted is no change.

    Other code or values are no certain change, since a callback may read a deadline or a path.
    """
    records = then.get("callbacks", now["callbacks"]), now["callbacks"]
    for name in sorted({*records[0], *records[1], *acted}):
        old, new = (
            [each[name]["every"], each[name]["memory"]] if name in each else None
            for each in records
        )
        own, text = now["callbacks"].get(name, {}), f"the callback {name!r}"
        steers = name in acted or own.get("steers", False)
        advice = "" if steers else " (if it only logs, give it writes=True)"
        if old != new and (name in acted or own.get("monitor")):
            yield Difference("callbacks", name, text)
        elif new and (old != new or _has_changed(f"callback/{name}", then, now)):
            yield Difference("callbacks", name, text + advice, is_certain=False, steers=steers)


def _in_functions(then: Experiment, now: Experiment) -> Iterator[Difference]:
    for name in now["functions"]:
        kind, _, own = name.partition("/")
        if kind != "callback" and _has_changed(name, then, now):
            text = f"the metric {own!r}" if own else "the function of reweight"
            yield Difference("functions", name, text, is_certain=not changed_libraries(then, now))


def _has_changed(function: str, then: Experiment, now: Experiment) -> bool:
    stored = then.get("functions", {}).get(function, {})
    return not stored.items() <= now["functions"][function].items()


def _in_code(then: Experiment, now: Experiment) -> Iterator[Difference]:
    old, new = then.get("code", {}), now["code"]
    changed = [name for name in differing_keys(old, new) if name != "inits" or name in old]
    if not (wholes := [name for name in (WHOLE, "evaluation", "inits") if name in changed]):
        return
    if not old or changed_libraries(then, now):
        text = "its code, which other versions of the libraries have traced"
        yield Difference("code", WHOLE, text, is_certain=False)
        return
    parts = [name for name in changed if name not in wholes]
    for name in (parts or [WHOLE]) if WHOLE in changed else wholes:
        text = repr(name.removeprefix("term/")) if name.startswith("term/") else _described(name)
        kind = "start" if name == "inits" else "code"
        yield Difference(kind, name, "a rule for mu" if name == "mu" else text)


def _is_same(name: str, old: Any, new: Any) -> bool:
    if name == "stop.patience":  # more of it is the same experiment
        return new is None or (old is not None and new >= old)
    if name == "has_mean_weight":  # one that is given now is compared by its value
        return new or not old
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-6)
    return old == new


def _described(name: str, *values: Any) -> str:
    shown = [f"{value:.6g}" if isinstance(value, float) else value for value in values]
    return _WORDS.get(name, name) + (" (from {} to {})".format(*shown) if values else "")
