"""``sweep``: lay out the members, and run them side by side."""

import dataclasses
import itertools
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from jaxtrain.core.arguments import check_choice, check_count
from jaxtrain.data.feeds import feed_kind
from jaxtrain.devices.placement import Devices, as_devices
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver import interrupts
from jaxtrain.driver.options import Options
from jaxtrain.setup.validation import validation_sets
from jaxtrain.study import points
from jaxtrain.study.family import Family
from jaxtrain.study.folds import Folds
from jaxtrain.study.inner import on_inner_rows
from jaxtrain.study.lockstep import Lockstep
from jaxtrain.study.points import Points
from jaxtrain.study.results import Member, Study
from jaxtrain.study.runner import Group, Job, Runner
from jaxtrain.study.splits import Split
from jaxtrain.trainer import Trainer

_VMAP_WIDTH = 64
MAX_PARALLEL = 1024  # each is a thread


def sweep(
    build: Callable[..., Trainer],
    train: Any,
    *,
    key: jax.Array,
    over: Points = None,
    static: Points = None,
    seeds: int = 1,
    folds: Any = None,
    inner: Any = None,
    mode: Literal["threads", "vmap"] | None = None,
    parallel: int | None = None,
    devices: Devices = None,
    **fit_options: Any,
) -> Study:
    """Train one model for every combination of settings, every seed and every fold.

    A combination of settings is called a point, and each run a member of the study. A member is
    ``fit(build(key, **point), train, key=key, ...)``.

    Args:
        build: A pure function that makes a ``jt.Trainer`` from a key and a point. It is also
            called under ``jax.jit``, with a traced key and traced values from ``over``.
        train: The training data, as for ``fit``. With ``folds``, all the rows, as arrays or frames.
        over: A grid ``{"mu": [0.1, 1.0]}``, or a list of points, of numbers such as mu, a learning
            rate or a target. They reach ``build`` as floats, and one compilation serves them all.
        static: The same for any other values, such as a width. Each is compiled separately, and is
            combined with every point of ``over``.
        seeds: How many runs each point gets. Seed n has the key ``jax.random.fold_in(key, n)``.
        folds: Cross-validate. Give a count of folds, to which ``key`` deals the rows at random; a
            scikit-learn splitter; a list of pairs (training rows, validation rows); or ``"group"``
            to leave out each group in turn, in sorted order. The rows that a fold leaves out are
            its validation set ``valid``, and preprocessing is fitted without them.
        inner: The share of each fold's training rows to hold out as a second validation set,
            ``inner``. Early stopping then watches that in place of the rows that score the fold.
            They are held out as the folds are: as whole groups, as the latest rows of a series, or
            at random. To choose them otherwise, give a scikit-learn splitter, whose last split of
            the training rows is used. With ``stop`` the default is 0.1. With 0, early stopping
            watches the fold's own rows, whose score then looks better than that of new data would.
        mode: Whether members run side by side in ``"threads"`` or under ``"vmap"``. The default
            is threads on a CPU, and ``vmap`` elsewhere.
        parallel: How many members a device runs at once. The default is one thread for each core,
            or 64 members under ``vmap``.
        devices: The devices to use, by default all local accelerators. Each member runs on one.
        fit_options: Any other options of ``fit``, which apply to each member. With ``run_dir``,
            repeating the call continues the study. ``callbacks`` may be a function
            ``(point, seed) -> callbacks``, or with folds ``(point, seed, fold) -> callbacks``.

    >>> def build(key, lr):
    ...     return trainer.replace(optimizer=optax.adam(lr))
    >>> jt.sweep(build, data, over={"lr": [0.01, 0.1]}, seeds=2, key=key, epochs=2, progress=False)
    Study(points=2, members=4, failed=0)
    """
    if not callable(build):
        raise TypeError("Pass a function first: build(key, **point), which returns a jt.Trainer.")
    for name in sorted(fit_options.keys() & {"state", "shard_params"}):
        raise TypeError(
            f"sweep takes no {name}=: each of its runs starts from the trainer that build "
            f"makes, on one device. Leave it out."
        )
    options = Options(key=key, **fit_options)
    if inner is not None and folds is None:
        raise ValueError("inner= holds out a part of each fold's training rows. Add folds=.")
    folded = None if folds is None else Folds(train, folds, inner, options)
    if folded and folded.splits[0].inner is not None:
        options = dataclasses.replace(options, stop=on_inner_rows(options.stop), stop_on="inner")
    if folded and options.stop is None:  # the folds are scored by their last models
        options = dataclasses.replace(options, validates_last_epoch=True)
    with jax.set_mesh(None):  # members run in other threads, which have no mesh
        words = jax.device_get(jax.random.key_data(options.key))
        key = jax.random.wrap_key_data(words, impl=jax.random.key_impl(options.key))
        jobs = _jobs(build, over, static, seeds, key, folded.splits if folded else [])
        if folded and isinstance(folds, numbers.Integral):
            each = {job.family: job for job in jobs}.values()
            folded.refuse_cut_groups(job.family.built(key, job.values) for job in each)
    runtimes = _runtimes(devices)
    chosen, width = _schedule(mode, parallel, runtimes, options.key)
    sets = [train, *validation_sets(options.valid).values()]
    if not all(feed_kind(rows).can_be_shared(rows) for rows in sets):
        chosen, width, runtimes = "threads", 1, runtimes[:1]
    width = min(width, -(-len(jobs) // len(runtimes)))
    with interrupts.deferred(options.run_dir is not None) as interrupt:
        runner = Runner(train, folded, options, [job.member for job in jobs], interrupt)
        jobs.sort(key=lambda job: job.member.fold or 0)  # so that few folds are in memory at once
        if chosen == "threads":
            runner.run([([job], None) for job in jobs], runtimes * width)
        else:
            runner.run(list(_in_lockstep(jobs, width, folded)), runtimes)
    return Study(runner.members, folded.rows.get("x") if folded else None, fit_options.get("stop"))


def _jobs(
    build: Any, over: Points, static: Points, seeds: int, key: jax.Array, splits: list[Split]
) -> list[Job]:
    check_count("seeds", seeds)
    traced, fixed = points.as_points("over", over), points.as_points("static", static)
    points.check_size(len(traced) * len(fixed) * seeds * max(1, len(splits)))
    if splits and "folds" in traced[0] | fixed[0]:
        raise ValueError("With folds=, the table has a column 'folds'. Give yours another name.")
    if both := sorted(traced[0].keys() & fixed[0].keys()):
        raise ValueError(f"{both} are in both over and static. Keep each in one.")
    bases: dict[Any, Any] = {}
    folds: list[tuple[Any, Any]] = list(enumerate(splits)) or [(None, None)]
    families = [(point, Family(build, point, bases)) for point in fixed]
    keys = [jax.random.fold_in(key, seed) for seed in range(seeds)]
    jobs: list[Job] = []
    for (point, family), given in itertools.product(families, traced):
        values = points.traceable(given)
        for seed, (fold, split) in itertools.product(range(seeds), folds):
            member = Member(given | point, seed, keys[seed], fold=fold, split=split)
            jobs.append(Job(len(jobs), member, family, values))
    return jobs


def _runtimes(devices: Devices) -> list[Runtime]:
    """Simulated CPU devices share their cores, and each would compile for itself."""
    if devices is None and (jax.default_backend() == "cpu" or jax.local_device_count() == 1):
        return [Runtime(residents={})]
    chosen = as_devices(jax.local_devices() if devices is None else devices)
    if not set(chosen) <= set(jax.local_devices()):
        raise ValueError("A sweep runs in one process. Pass some of jax.local_devices().")
    return [dataclasses.replace(Runtime.of([device], None), residents={}) for device in chosen]


def _schedule(
    mode: str | None, parallel: int | None, runtimes: list[Runtime], key: jax.Array
) -> tuple[str, int]:
    """Return the mode, and how many members may run at once on a device."""
    on_cpu = runtimes[0].placement.platform == "cpu"
    mode = ("threads" if on_cpu else "vmap") if mode is None else mode
    check_choice("mode", mode, ("threads", "vmap"))
    if "rbg" in str(jax.random.key_impl(key)):  # under vmap, all would draw from the first key
        mode = "threads"
    if parallel is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        parallel = _VMAP_WIDTH if mode == "vmap" else max(1, on_cpu * (cores or 1) // len(runtimes))
    check_count("parallel", parallel, most=MAX_PARALLEL)
    return mode, parallel


def _in_lockstep(jobs: list[Job], width: int, folds: Folds | None) -> Iterator[Group]:
    """Members go together if they share their rows, or have few rows and equally many."""
    stacks = folds is not None and folds.may_stack(width)
    alike = dict[Any, list[Job]]()
    for job in jobs:
        split = job.member.split
        rows = tuple(split.sizes.values()) if split and stacks else split
        alike.setdefault((job.family, rows), []).append(job)
    for group in alike.values():
        count, together = -(-len(group) // width), group[0].family.together
        for batch in (group[first::count] for first in range(count)):
            yield batch, Lockstep(len(batch), -(-len(group) // count), together, not stacks)
