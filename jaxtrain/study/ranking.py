"""Say whether a column of the history is the same function of the model at every point."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.core.closures import contents_of
from jaxtrain.core.step.stages import model_of
from jaxtrain.trainer import Trainer


def require_comparable(column: str, trainers: Mapping[str, Trainer]) -> None:
    """Refuse to rank by a score that depends on the point. ``trainers`` are by point."""
    if not trainers or (other := _first_to_differ(column.split("/", 1)[-1], trainers)) is None:
        return
    first, rows = next(iter(trainers)), column.partition("/")[0]
    shared = [name for name in trainers[first].metrics if not _first_to_differ(name, trainers)]
    repair = "Give the trainer a metric that does not depend on the point, and name its column"
    if shared:
        repair = f"Name a column that is the same for all, such as '{rows}/{shared[0]}'"
    raise ValueError(
        f"{column!r} is another function at {other} than at {first}, so its values do not say "
        f"which model is better. {repair}, as in study.best(column, mode). If you know that they "
        f"can be compared, choose from study.table()."
    )


def _first_to_differ(score: str, trainers: Mapping[str, Trainer]) -> str | None:
    each = {point: _definition(score, trainer) for point, trainer in trainers.items()}
    first = next(iter(each.values()))
    return next((point for point, own in each.items() if own != first), None)


def _definition(score: str, trainer: Trainer) -> dict[str, int]:
    """The checksums of a term or metric, and of all but the model on which its value depends."""
    objective, scorers = trainer.objective, {**trainer.objective.terms, **trainer.metrics}
    own = {n: each for n, each in scorers.items() if f"{score}/".startswith(f"{n}/")}
    if score == "loss":
        own = {"objective": objective}  # type: ignore[dict-item]
    if not own:
        return {}  # it is no score, or a callback has added it
    parts: dict[str, Any] = {**own, "prepare": trainer.prepare}
    preprocess = model_of(trainer).preprocess_fn
    if contents_of({"": preprocess}).words & {"y", "weight"}:
        parts["preprocess"] = trainer.preprocess or preprocess
    read: dict[str, Any] = {f"let/{name}": (name, let) for name, let in objective.lets.items()}
    read["task"] = "task", objective.terms["task"]
    follows_task = any(getattr(each, "follows_task", False) for each in own.values())
    while True:
        checksums, words = contents_of(parts, with_settings=True)
        words |= {"task"} if follows_task else set()
        more = {path: part for path, (name, part) in read.items() if name in words}
        if more.keys() <= parts.keys():
            return checksums
        parts |= more
