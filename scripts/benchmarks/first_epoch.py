"""Time the way to the end of the first epoch, for `jt.fit` and for a hand-written loop.

    uv run scripts/benchmarks/first_epoch.py

Each figure is the median over fresh processes, counted from when JAX, optax and the data are
loaded. So it includes `import jaxtrain`, building the model, tracing and compiling. The workloads
are those of benchmark.py. "cached" is with JAX's persistent compilation cache, once filled.
"""

import argparse
import compileall
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # for their data and models

PEERS = {"tabular": "hand_scan", "mlp": "hand_scan", "cnn": "hand_loop"}
ROWS = {"tabular": 64_000, "mlp": 59_904, "cnn": 1280}


def first_epoch(name: str, workload: str) -> dict[str, float]:
    import contenders
    import jax
    import optax
    from peers import loops, workloads

    x, y = (array[: ROWS[workload]] for array in workloads.load(workload))
    batch, layers = (workloads.WORKLOADS[workload][part] for part in ("batch", "layers"))
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda e, _, **more: events.append(e))
    wall, cpu = time.perf_counter(), time.process_time()
    if name == "fit":
        import jaxtrain as jt

        key, objective = jax.random.key(0), jt.Objective(jt.losses.cross_entropy())
        objective = objective.add("logits", jt.penalties.spectral_decoupling(), 1e-3)
        trainer = jt.Trainer(contenders.function_model(layers, key), objective, optax.adam(1e-3))
        jt.fit(trainer, (x, y), key=key, epochs=1, batch_size=batch, progress=False)
    else:
        next(loops.PEERS[name](x, y, batch, layers))
    return {
        "seconds": time.perf_counter() - wall,
        "CPU seconds": time.process_time() - cpu,
        "programs": events.count("/jax/core/compile/backend_compile_duration"),
    }


def in_a_process(name: str, workload: str, cache: str | None) -> dict[str, float]:
    settings = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    if cache:
        settings["JAX_COMPILATION_CACHE_DIR"] = cache
        settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, __file__, "--one", name, "--workloads", workload]
    return json.loads(subprocess.check_output(command, env=settings))


def compare(workload: str, repeats: int, cache: str | None) -> None:
    names = [PEERS[workload], "fit"]
    for name in names if cache else ():
        in_a_process(name, workload, cache)
    runs = [[in_a_process(name, workload, cache) for name in names] for _ in range(repeats)]
    print(
        f"{workload}, {'cached' if cache else 'not cached'}: {' and '.join(names)}, and their ratio"
    )
    for figure in runs[0][0]:
        peer, ours = (statistics.median(run[n][figure] for run in runs) for n in (0, 1))
        ratio = statistics.median(run[1][figure] / run[0][figure] for run in runs)
        print(f"  {figure:12}{peer:8.2f}{ours:8.2f}{ratio:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(first_epoch(arguments.one, arguments.workloads[0])))
        return
    package = importlib.util.find_spec("jaxtrain").submodule_search_locations[0]
    compileall.compile_dir(package, quiet=1)  # as installing does
    for workload in arguments.workloads:
        compare(workload, arguments.repeats, None)
        with tempfile.TemporaryDirectory() as cache:
            compare(workload, arguments.repeats, cache)


if __name__ == "__main__":
    main()
