"""Time `jt.fit` beside hand-written loops, and print the ratios. Run it on an idle machine.

    uv run scripts/benchmarks/benchmark.py

The hand-written loops are in peers/. The method is in docs/reference/benchmark.md.
"""

import argparse
import compileall
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

Turn = dict[str, float]

CONTENDERS = Path(__file__).with_name("contenders.py")
# Turns timed in each process, and the rows of a turn. Short turns follow a drifting machine better.
TURNS = {"tabular": 40, "mlp": 15, "cnn": 15}
ROWS = {"tabular": 64_000, "mlp": 59_904, "cnn": 1280}
BATCH = {"tabular": 64, "mlp": 128, "cnn": 128}
# Workloads of their own: the peer, the turns, and the goal for peak memory.
LARGE = {
    "tokens": ("hand_scan", 15, 1.1),
    "wide": ("hand_loop", 10, 1.15),
    "wide_tenth": ("hand_loop", 15, 1.15),
    "lora": ("hand_loop", 7, 1.25),
}
SECTIONS = (
    "epochs",
    "memory",
    "rows",
    "checkpoints",
    "terms",
    "gradients",
    "sweep",
    "pooling",
    "import",
    *LARGE,
)


class Contender:
    """A process that runs one epoch each time it is asked."""

    def __init__(self, script: Path, name: str, workload: str, flags: list[str]) -> None:
        self.name, self.log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in close)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        command = [sys.executable, script, name, workload, *flags]
        self.process = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        self.turns = [self._read()]

    def turn(self) -> None:
        self.process.stdin.write("\n")
        self.turns.append(self._read())

    def close(self) -> None:
        self.process.communicate()
        self.log.close()

    def _read(self) -> Turn:
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        sys.exit(f"{self.name} failed:\n{self.log.read()}")


class Race:
    """The turns of several contenders, taken in rotation, over several sets of fresh processes."""

    def __init__(
        self,
        workload: str,
        names: list[str],
        turns: int,
        repeats: int,
        script: Path = CONTENDERS,
        **flags: int,
    ) -> None:
        self.runs: dict[str, list[list[Turn]]] = {name: [] for name in names}
        options = [f"--{flag}={value}" for flag, value in flags.items()]
        for _ in range(repeats):
            with contextlib.ExitStack() as stack:
                running = [
                    stack.enter_context(
                        contextlib.closing(Contender(script, name, workload, options))
                    )
                    for name in names
                ]
                for turn in range(turns):
                    for contender in running[:: 1 if turn % 2 else -1]:
                        contender.turn()
                for contender in running:
                    self.runs[contender.name].append(contender.turns)

    def seconds(self, name: str) -> list[float]:
        return [turn["seconds"] for turns in self.runs[name] for turn in turns[1:]]

    def time_ratio(self, name: str, other: str) -> float:
        pairs = zip(self.seconds(name), self.seconds(other), strict=True)
        return statistics.median(a / b for a, b in pairs)

    def peak(self, name: str) -> float:
        per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
        return statistics.median(turns[-1]["peak"] for turns in self.runs[name]) / per_megabyte

    def show(self) -> None:
        print(f"  {'':16}{'epoch s':>10}{'first s':>10}{'peak MB':>10}{'last loss':>11}")
        for name, runs in self.runs.items():
            epoch = statistics.median(self.seconds(name))
            first = statistics.median(turns[0]["seconds"] for turns in runs)
            loss = runs[-1][-1]["loss"]
            print(f"  {name:16}{epoch:10.4f}{first:10.2f}{self.peak(name):10.0f}{loss:11.4f}")


def verdict(label: str, value: float, goal: float) -> None:
    outcome = "met" if value <= goal else "MISSED"
    print(f"  {label:44}{value:7.3f}   at most {goal:<5} {outcome}", flush=True)


def epochs(workload: str, repeats: int, others: list[str]) -> None:
    # On a CPU, a scanned convolution is so slow that only its memory counts.
    peer, goal = ("hand_loop", 1.05) if workload == "cnn" else ("hand_scan", 0.9)
    names = list(dict.fromkeys([peer, "fit", "fit_nnx", "hand_loop", "fit_stream", *others]))
    race = Race(workload, names, TURNS[workload], repeats, rows=ROWS[workload])
    race.show()
    verdict(f"time: fit / {peer}", race.time_ratio("fit", peer), goal)
    verdict("time: fit_nnx / fit", race.time_ratio("fit_nnx", "fit"), 1.05)
    verdict("time: fit_stream / hand_loop", race.time_ratio("fit_stream", "hand_loop"), 1.0)
    for other in others:
        print(f"  {'time: fit / ' + other:44}{race.time_ratio('fit', other):7.3f}")


def memory(workload: str) -> None:
    race = Race(workload, ["hand_scan", "fit"], 0 if workload == "cnn" else 3, repeats=1)
    verdict("memory: fit / hand_scan", race.peak("fit") / race.peak("hand_scan"), 1.2)


def rows(workload: str) -> None:
    turns = 60 if workload == "tabular" else 20
    race = Race(workload, ["fit", "fit_10x_rows"], turns, 1, rows=ROWS[workload])
    ratio = 10 * sum(race.seconds("fit_10x_rows")) / sum(race.seconds("fit"))
    verdict("time: ten times the rows / fit", ratio, 11)
    print(f"  peak MB: {race.peak('fit'):.0f}, and {race.peak('fit_10x_rows'):.0f} at ten times")


def checkpoints(workload: str) -> None:
    trial = Race(workload, ["fit"], 3, 1, rows=ROWS[workload])
    steps = round(30 / statistics.median(trial.seconds("fit")) * ROWS[workload] / BATCH[workload])
    race = Race(workload, ["fit", "fit_saved"], 50, 1, steps=max(50, steps))
    plain, saved = (sum(turn["seconds"] for turn in runs[0]) for runs in race.runs.values())
    verdict(f"time: {plain:.0f} s run, saved / unsaved", saved / plain, 1.05)


def terms(workload: str, repeats: int) -> None:
    for name in ("irm", "vrex", "coral"):
        pair = [f"fit_{name}", f"hand_{name}"]
        race = Race(workload, pair, TURNS[workload], repeats)
        verdict(f"time: {' / '.join(pair)}", race.time_ratio(*pair), 1.1)
    if workload == "mlp":
        race = Race(workload, ["fit_target", "fit", "fit_balance"], TURNS[workload], repeats)
        verdict("time: fit_target / fit", race.time_ratio("fit_target", "fit"), 1.05)
        verdict("time: fit_balance / fit", race.time_ratio("fit_balance", "fit"), 1.15)


def gradients(workload: str) -> None:
    """By the total, since only some epochs hold a measurement."""
    race = Race(workload, ["fit", "fit_gradients"], 60, 1, rows=ROWS[workload])
    ratio = sum(race.seconds("fit_gradients")) / sum(race.seconds("fit"))
    verdict("time: fit(gradients=True) / fit", ratio, 1.05)


def sweep(repeats: int) -> None:
    race = Race("tabular", ["sweep", "hand_scans"], 0, repeats)
    ours, theirs = ([turns[0]["seconds"] for turns in runs] for runs in race.runs.values())
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    verdict(f"time: sweep / 16 hand_scan runs, of {statistics.median(theirs):.0f} s", ratio, 0.333)
    alone = Race("tabular", ["hand_scan"], 9, repeats).runs["hand_scan"]
    apart = 16 * statistics.median(sum(turn["seconds"] for turn in turns) for turns in alone)
    verdict(f"time: sweep / 16 processes, of {apart:.0f} s", statistics.median(ours) / apart, 0.333)


def pooling(repeats: int) -> None:
    peer = "torch_loop" if importlib.util.find_spec("torch") else None
    names = ["fit_max_pool", "fit", *filter(None, [peer])]
    race = Race("cnn", names, TURNS["cnn"], repeats, rows=ROWS["cnn"])
    race.show()
    print(f"  {'time: fit_max_pool / fit':44}{race.time_ratio('fit_max_pool', 'fit'):7.3f}")
    if peer:
        verdict(f"time: fit_max_pool / {peer}", race.time_ratio("fit_max_pool", peer), 1.0)
    else:
        print("  Install torch to compare with torch_loop.")


def large(workload: str) -> None:
    peer, turns, goal = LARGE[workload]
    race = Race(workload, [peer, "fit"], turns, repeats=1)
    race.show()
    verdict(
        f"time: fit / {peer}", race.time_ratio("fit", peer), 1.03 if "wide" in workload else 1.05
    )
    verdict(f"memory: fit / {peer}", race.peak("fit") / race.peak(peer), goal)


def import_time() -> None:
    code = (
        "import time, jax, optax; began = time.perf_counter(); import jaxtrain; "
        "print(time.perf_counter() - began)"
    )
    package = importlib.util.find_spec("jaxtrain").submodule_search_locations[0]
    compileall.compile_dir(package, quiet=1)  # as installing does
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    verdict("seconds beyond jax and optax", statistics.median(times), 0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(TURNS), default=list(TURNS))
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--also", nargs="+", default=[], help="more peers, such as flax_nnx")
    parser.add_argument("--repeats", type=int, default=2, help="sets of fresh processes")
    arguments = parser.parse_args()
    sections, repeats = arguments.sections, arguments.repeats

    version = importlib.metadata.version("jax")
    print(f"jax {version}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    small = set(sections) - {"import", *LARGE}
    for workload in arguments.workloads if small else ():
        print(workload, flush=True)
        if "epochs" in sections:
            epochs(workload, repeats, arguments.also)
        if "terms" in sections and workload != "cnn":
            terms(workload, repeats)
        if "sweep" in sections and workload == "tabular":
            sweep(repeats)
        if "pooling" in sections and workload == "cnn":
            pooling(repeats)
        for section in (gradients, memory, rows, checkpoints):
            if section.__name__ in sections:
                section(workload)
    for workload in [name for name in LARGE if name in sections]:
        print(workload, flush=True)
        large(workload)
    if "import" in sections:
        print("import")
        import_time()


if __name__ == "__main__":
    main()
