"""The memory that a step will need, from its compiled program."""

from collections.abc import Iterator

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.data.block import Block
from jaxtrain.diagnose.findings import Finding, memory_in_words
from jaxtrain.driver.stepping.training import Training


def of_a_step(training: Training, state: TrainState, batch: Batch) -> dict[str, int]:
    """Bytes on one device, by what they hold."""
    traced = training.trace(state, Block(batch, None, 0, 1, last=True))
    usage = traced.lower().compile().memory_analysis()
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    teachers = [term.frozen for term in state.terms.values()]
    sizes = {
        "parameters": _size((state.params, state.average)),
        "optimizer": _size(state.opt_state),
        "frozen": _size((state.frozen, state.model_state, teachers)),
        "batch": _size(batch),
        "temporaries": usage.temp_size_in_bytes + results,
    }
    return sizes | {"total": sum(sizes.values())}


def too_much(sizes: dict[str, int]) -> Iterator[Finding]:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit and sizes["total"] > limit:
        message = f"The device has {limit / 2**20:,.0f} MiB. {memory_in_words(sizes)}"
        yield Finding("warning", "memory", None, message)


def _size(tree: PyTree) -> int:
    """An array that is held twice counts once."""
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}.values()
    return sum((a.addressable_data(0) if isinstance(a, jax.Array) else a).nbytes for a in arrays)
