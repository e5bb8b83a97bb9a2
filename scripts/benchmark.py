"""Time `jt.fit` beside hand-written loops, and print the ratios. Run it on an idle machine.

    uv run scripts/benchmark.py PEERS

PEERS is the folder that holds peers.py and workloads.py. The method is in docs/benchmark.md.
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

# Epochs timed in each process, and steps in each epoch.
EPOCHS = {"tabular": 20, "mlp": 8, "cnn": 2}
STEPS = {"tabular": 1000, "mlp": 468, "cnn": 100}
SECTIONS = ("epochs", "rows", "checkpoints", "import")


class Contender:
    """A process that runs one epoch each time it is asked."""

    def __init__(self, peers: Path, name: str, workload: str) -> None:
        command = [sys.executable, Path(__file__).with_name("contenders.py"), peers, name, workload]
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in close)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        self.turns = [self._read()]

    def turn(self, message: str = "\n") -> None:
        self.process.stdin.write(message)
        self.turns.append(self._read())

    def close(self) -> None:
        self.process.communicate()
        self.log.close()

    def _read(self) -> Turn:
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        sys.exit(f"{self.process.args[-2:]} failed:\n{self.log.read()}")


class Race:
    """The turns of several contenders, taken in rotation, over several sets of fresh processes."""

    def __init__(
        self, peers: Path, workload: str, epochs: dict[str, int], repeats: int, message: str = "\n"
    ) -> None:
        self.runs: dict[str, list[list[Turn]]] = {name: [] for name in epochs}
        for _ in range(repeats):
            with contextlib.ExitStack() as stack:
                running = {
                    name: stack.enter_context(contextlib.closing(Contender(peers, name, workload)))
                    for name in epochs
                }
                for epoch in range(max(epochs.values())):
                    for name in list(running)[:: 1 if epoch % 2 else -1]:
                        if epoch < epochs[name]:
                            running[name].turn(message)
                for name, contender in running.items():
                    self.runs[name].append(contender.turns)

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
            epoch = f"{statistics.median(times):.4f}" if (times := self.seconds(name)) else "-"
            first = statistics.median(turns[0]["seconds"] for turns in runs)
            loss = runs[-1][-1]["loss"]
            print(f"  {name:16}{epoch:>10}{first:10.2f}{self.peak(name):10.0f}{loss:11.4f}")


def verdict(label: str, value: float, goal: float) -> None:
    outcome = "met" if value <= goal else "MISSED"
    print(f"  {label:44}{value:7.3f}   at most {goal:<5} {outcome}", flush=True)


def epochs(peers: Path, workload: str, repeats: int, others: list[str]) -> float:
    names = ["hand_scan", "fit", "fit_nnx", "hand_loop", "fit_stream", *others]
    counts = dict.fromkeys(names, EPOCHS[workload])
    peer, goal = "hand_scan", 1.1
    if workload == "cnn":  # on a CPU, a scanned convolution is so slow that only its memory counts
        peer, goal, counts["hand_scan"] = "hand_loop", 1.05, 0
    race = Race(peers, workload, counts, repeats)
    race.show()
    verdict(f"time: fit / {peer}", race.time_ratio("fit", peer), goal)
    verdict("time: fit_nnx / fit", race.time_ratio("fit_nnx", "fit"), 1.05)
    verdict("time: fit_stream / hand_loop", race.time_ratio("fit_stream", "hand_loop"), 1.0)
    verdict("memory: fit / hand_scan", race.peak("fit") / race.peak("hand_scan"), 1.2)
    for other in others:
        print(f"  {'time: fit / ' + other:44}{race.time_ratio('fit', other):7.3f}")
    return statistics.median(race.seconds("fit"))


def rows(peers: Path, workload: str) -> None:
    count = max(1, EPOCHS[workload] // 2)
    race = Race(peers, workload, {"fit": count, "fit_10x_rows": count}, repeats=1)
    verdict("time: ten times the rows / fit", race.time_ratio("fit_10x_rows", "fit"), 11)
    print(f"  peak MB: {race.peak('fit'):.0f}, and {race.peak('fit_10x_rows'):.0f} at ten times")


def checkpoints(peers: Path, workload: str, repeats: int, epoch_seconds: float | None) -> None:
    if epoch_seconds is None:
        epoch_seconds = min(Race(peers, workload, {"fit": 2}, repeats=1).seconds("fit"))
    steps = round(30 / epoch_seconds * STEPS[workload])
    counts = {"whole_fit": 1, "whole_fit_saved": 1}
    race = Race(peers, workload, counts, repeats, message=f"\n{steps}\n")
    label = f"time: {statistics.median(race.seconds('whole_fit')):.0f} s run, saved / unsaved"
    verdict(label, race.time_ratio("whole_fit_saved", "whole_fit"), 1.05)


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
    parser.add_argument("peers", type=Path, help="the folder of peers.py and workloads.py")
    parser.add_argument("--workloads", nargs="+", choices=list(EPOCHS), default=list(EPOCHS))
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--also", nargs="+", default=[], help="more peers, such as flax_nnx")
    parser.add_argument("--repeats", type=int, default=3, help="sets of fresh processes")
    arguments = parser.parse_args()
    peers, sections, repeats = arguments.peers, arguments.sections, arguments.repeats
    if not (peers / "peers.py").is_file():
        parser.error(f"{peers} holds no peers.py")

    version = importlib.metadata.version("jax")
    print(f"jax {version}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for workload in arguments.workloads:
        print(workload, flush=True)
        seconds = epochs(peers, workload, repeats, arguments.also) if "epochs" in sections else None
        if "rows" in sections:
            rows(peers, workload)
        if "checkpoints" in sections:
            checkpoints(peers, workload, repeats, seconds)
    if "import" in sections:
        print("import")
        import_time()


if __name__ == "__main__":
    main()
