"""List the collectives in `fit`'s compiled step, and estimate on paper how 256 devices would scale.

    uv run scripts/benchmarks/collectives.py

It compiles for four simulated devices, each with the workload's whole batch, and takes no step.
"""

import collections
import math
import re

import jax
import numpy as np
from synthetic import WORKLOADS

from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.block import Block
from jaxtrain.data.feed import FeedRequest
from jaxtrain.devices.placement import Placement
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver.stepping.ownership import Ownership
from jaxtrain.driver.stepping.training import Training
from jaxtrain.setup.programs import Programs

# Assumed, not measured: sustained arithmetic, a device's network link, and one hop's delay.
DEVICES, FLOPS, BYTES_A_SECOND, HOP_SECONDS = 256, 200e12, 50e9, 5e-6
COLLECTIVE = r"= (.*?) (all-[\w-]+?|collective-\w+|reduce-scatter)(?:-start)?\("


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    placement, key = Placement.of(jax.devices("cpu"), None), jax.random.key(0)
    print(
        f"{'':8}{'parameters':>12}{'numbers sent':>14}{'compute us':>12}{'network us':>12}  share"
    )
    for name, workload in WORKLOADS.items():
        trainer, rows = workload.trainer(key), 4 * workload.batch
        data = dict(zip("xy", workload.data(rows), strict=True))
        with placement.active():
            state, programs = trainer.init(key, data), Programs(trainer, placement)
            block = Block(*placement.replicated((data, np.arange(rows)[None])), 0, 1, last=True)
            feed = ArrayFeed(data, FeedRequest(name, Runtime(placement)))
            steps = Training(programs, feed, {}, state, data, Ownership())
            program = steps.trace(state, block).lower().compile()
        found = re.findall(COLLECTIVE, program.as_text())
        shapes = re.findall(r"\[([\d,]*)\]", " ".join(shape for shape, _ in found))
        sent = sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)
        # A ring's bytes and a tree's hops, with nothing hidden behind arithmetic.
        network = 2 * 4 * sent / BYTES_A_SECOND + len(found) * 2 * math.log2(DEVICES) * HOP_SECONDS
        compute = program.cost_analysis()["flops"] / FLOPS
        parameters = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        kinds = dict(collections.Counter(kind for _, kind in found))
        print(
            f"{name:8}{parameters:12,}{sent:14,}{1e6 * compute:12.1f}{1e6 * network:12.0f}"
            f"{compute / (compute + network):7.1%}  {kinds}"
        )


if __name__ == "__main__":
    main()
