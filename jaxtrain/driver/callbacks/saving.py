"""Save the model every so many epochs, and load those snapshots."""

import os
import re

import jax

from jaxtrain.core.arguments import check_count
from jaxtrain.core.factories import factory
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import is_large
from jaxtrain.driver.callbacks.events import Callback, Event, Traits
from jaxtrain.driver.load import readers, restore_model
from jaxtrain.store import checkpoint, items
from jaxtrain.store.files import locate, writing
from jaxtrain.store.location import Location
from jaxtrain.trainer import Trainer


@factory
def snapshots(
    directory: str | os.PathLike[str], every_epochs: int = 1, keep: int | None = None
) -> Callback:
    """Make a callback that saves the model at regular intervals, for ``load_snapshots`` to read.

    Args:
        directory: The directory to save in. It must not hold the snapshots of another run.
        every_epochs: The number of epochs between snapshots.
        keep: How many of the newest snapshots to keep. None keeps them all.

    >>> callbacks = [jt.callbacks.snapshots("runs/cycles", every_epochs=10, keep=5)]
    """
    check_count("every_epochs", every_epochs)
    if keep is not None:
        check_count("keep", keep)
    folder = locate(directory)
    items.import_orbax()

    def on_train_begin(event: Event) -> None:
        is_own = event.resumed and event.memory.get("folder", folder.name) == folder.name
        event.memory["folder"] = folder.name
        if not is_own and _snapshot_paths(folder):
            raise ValueError(f"{directory} holds another run's snapshots. Choose a new directory.")

    def on_epoch_end(event: Event) -> None:
        event.memory["folder"] = folder.name
        if event.epoch % every_epochs:
            return
        path, model = folder / f"epoch-{event.epoch}", event.model
        facts = {
            "preprocess": model.preprocess_fn is not None,
            "columns": model.columns,
            "row_keys": model.row_keys,
            "trainable": model.rules.trainable,
        }
        base = [leaf for leaf in jax.tree.leaves(model.frozen) if is_large(leaf)]
        with writing(folder):
            items.remove(path)  # a resumed run may come to it again, perhaps with other settings
            frozen = checkpoint.write_once(folder / "frozen", folder, base)
            checkpoint.write(path, model, facts, frozen)
            ended = [old for n, old in _snapshot_paths(folder).items() if n <= event.epoch]
            for old in ended[:-keep] if keep else ():
                items.remove(old)

    return Callback(
        on_train_begin=on_train_begin,
        on_epoch_end=on_epoch_end,
        memory={"folder": None},
        name="snapshots",
        traits=Traits(saves_model=True),
        writes=True,
    )


def load_snapshots(directory: str | os.PathLike[str], like: Trainer | Model) -> dict[int, Model]:
    """Load the models that ``snapshots`` saved, and return them as a dict by epoch.

    Args:
        directory: The directory that was given to ``snapshots``.
        like: A trainer or a model that is built as it was for training, with any parameter values.
            It supplies the code, which a snapshot does not hold.

    >>> callbacks = [jt.callbacks.snapshots("runs/ensemble", keep=2)]
    >>> _ = jt.fit(trainer, data, key=key, epochs=3, callbacks=callbacks, progress=False)
    >>> list(jt.callbacks.load_snapshots("runs/ensemble", trainer))
    [2, 3]
    """
    models = {}
    folder = locate(directory)
    hosts = readers(like)

    def whole() -> list[int]:
        return [n for n, path in _snapshot_paths(folder).items() if items.is_committed(path)]

    repairs = checkpoint.Repairs("Delete it to load the others.")
    with hosts.failing_together():
        for epoch in hosts.from_first(whole):
            saved = checkpoint.read(folder / f"epoch-{epoch}", repairs, hosts)
            paths = ("params", "state", "statistics", "frozen")
            models[epoch] = restore_model(saved, paths, like, saved.record)
    if not models:
        raise ValueError(f"{directory} holds no snapshots. Pass the directory given to snapshots.")
    return models


def _snapshot_paths(folder: Location) -> dict[int, Location]:
    hits = (re.fullmatch(r"epoch-(\d+)", name) for name in folder.names())
    return {epoch: folder / f"epoch-{epoch}" for epoch in sorted(int(n[1]) for n in hits if n)}
