"""Run a study's members in threads, and collect what becomes of them."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from jaxtrain.core.arguments import call_with_optional, wants
from jaxtrain.core.errors import warn
from jaxtrain.devices.mesh_apply import is_about_meshes
from jaxtrain.devices.runtime import Runtime
from jaxtrain.devices.threads import with_own_settings
from jaxtrain.driver.callbacks.events import by_name
from jaxtrain.driver.interrupts import Interrupt
from jaxtrain.driver.options import Options
from jaxtrain.driver.phases import run_phases
from jaxtrain.driver.progress import Progress, format_values
from jaxtrain.driver.stepping.nonfinite import NonFiniteError
from jaxtrain.store.files import locate
from jaxtrain.study import manifest
from jaxtrain.study.family import Family, MemberPrograms
from jaxtrain.study.folds import Folds
from jaxtrain.study.inner import refuse_steering_by_the_fold
from jaxtrain.study.lockstep import Lockstep
from jaxtrain.study.points import Point, describe
from jaxtrain.study.results import Member

_PRINTING = threading.Lock()  # or members that end together would share a line


class Job(NamedTuple):
    number: int
    member: Member
    family: Family
    values: Point


Group = tuple[list[Job], Lockstep | None]


class Runner:
    def __init__(
        self,
        train: Any,
        folds: Folds | None,
        options: Options,
        members: list[Member],
        interrupt: Interrupt,
    ) -> None:
        self.members, self._train, self._options, self._stop = members, train, options, interrupt
        self._folds = folds
        self._directory = None if options.run_dir is None else locate(options.run_dir)
        self._progress, self._done = Progress(options.progress, 0, None), itertools.count(1)
        shared = {} if callable(options.callbacks) else by_name(options.callbacks)
        for name, callback in shared.items():
            if callback.writes and len(members) > 1:
                raise ValueError(
                    f"All runs of the sweep would write to one place through {name!r}. Pass a "
                    f"function, as in callbacks=lambda point, seed{', fold' if folds else ''}: "
                    f"[...], that gives each its own."
                )
        if folds:
            refuse_steering_by_the_fold(shared)

    def run(self, batches: list[Group], lanes: list[Runtime]) -> None:
        """Each lane takes the next batch when it is free."""
        if self._directory:
            manifest.begin(self._directory, self.members)
        waiting = iter(batches)

        def work(runtime: Runtime) -> None:
            for jobs, lockstep in waiting:
                shortest = lockstep.shortest_chunk if lockstep else None
                own = dataclasses.replace(runtime, shortest_chunk=shortest)
                self._side_by_side(self._member, [(job, own, lockstep) for job in jobs])

        self._side_by_side(work, [(runtime,) for runtime in lanes])
        if self._directory:
            manifest.write(self._directory, self.members)
        if failed := [member for member in self.members if member.error]:
            warn(
                f"{len(failed)} of {len(self.members)} members diverged, and are left out of the "
                f"table. The first has {_name(failed[0])}: {failed[0].error}"
            )

    def _side_by_side(self, fn: Callable[..., None], calls: list[tuple[Any, ...]]) -> None:
        fn = with_own_settings(fn)
        with ThreadPoolExecutor(len(calls), "jaxtrain-sweep") as threads:
            try:
                for future in [threads.submit(fn, *arguments) for arguments in calls]:
                    # Only the main thread runs signal handlers, and a signal that the system
                    # gave to another thread does not wake it.
                    while not wait([future], timeout=0.05).done:
                        pass
                    future.result()
            except BaseException:
                self._stop.request()
                raise

    def _member(self, job: Job, runtime: Runtime, lockstep: Lockstep | None) -> None:
        member, failure = job.member, None
        try:
            if self._stop.requested:
                return
            inputs = member.key, job.values
            trainer = job.family.member(*inputs)
            trainer = self._folds.with_columns(trainer) if self._folds else trainer
            programs = MemberPrograms(trainer, runtime.placement, job.family, inputs, lockstep)
            with self._opened(member, runtime) as (train, options, runtime):
                result = run_phases(programs, train, options, runtime, self._stop)
        except NonFiniteError as error:
            result, failure = error.result, error.with_traceback(None)
        except Exception as error:
            self._stop.request()
            error.add_note(f"This happened in the sweep's run with {_name(member)}.")
            if is_about_meshes(error):
                raise ValueError(
                    "Each run of a sweep trains on one device, outside any mesh, but this one "
                    "needs a mesh. Build it without shardings, or call jt.fit for each point."
                ) from error
            raise
        finally:
            if lockstep:
                lockstep.leave()
        member = dataclasses.replace(member, result=result, error=failure, trainer=trainer)
        self.members[job.number] = member
        shown = {name: value for name, value in member.values.items() if name.endswith("/task")}
        with _PRINTING:
            self._progress.note(
                f"member {next(self._done)}/{len(self.members)}  {_name(member)}  "
                f"{'diverged' if failure else result.stop_reason}  {format_values(shown)}"
            )

    def _opened(self, member: Member, runtime: Runtime) -> contextlib.AbstractContextManager[Any]:
        options = dataclasses.replace(
            self._options,
            key=member.key,
            progress=False,
            run_dir=manifest.member_path(self._directory, member) if self._directory else None,
            callbacks=self._callbacks(member),
        )
        if self._folds is None or member.fold is None:
            return contextlib.nullcontext((self._train, options, runtime))
        return self._folds.opened(member.fold, options, runtime)

    def _callbacks(self, member: Member) -> Any:
        make: Any = self._options.callbacks
        if not callable(make):
            return make
        if self._folds is None:
            return make(member.point, member.seed)
        made = call_with_optional(make, [member.point, member.seed], fold=member.fold)
        refuse_steering_by_the_fold(named := by_name(made))
        for name, callback in named.items():
            if callback.writes and not wants(make, 2, "fold") and self._folds.splits[1:]:
                raise ValueError(
                    f"All folds would write to one place through {name!r}. Give each its own, with "
                    f"callbacks=lambda point, seed, fold: [...]."
                )
        return made


def _name(member: Member) -> str:
    fold = "" if member.fold is None else f", fold={member.fold}"
    return describe(member.point | {"seed": member.seed}) + fold
