"""Rules for a term's weight. A number or any optax schedule also serves as ``mu``."""

from jaxtrain.mu.ratio import relative
from jaxtrain.mu.schedules import anneal, warmup

__all__ = ["anneal", "relative", "warmup"]
