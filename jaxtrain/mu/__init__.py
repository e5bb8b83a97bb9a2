"""Rules for a term's weight. A number or any optax schedule also serves as ``mu``."""

from jaxtrain.mu.constraint import target
from jaxtrain.mu.ratio import balance, relative
from jaxtrain.mu.schedules import anneal, resetting, warmup
from jaxtrain.mu.setpoints import mhof

__all__ = ["anneal", "balance", "mhof", "relative", "resetting", "target", "warmup"]
