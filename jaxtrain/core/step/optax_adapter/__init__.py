"""All that the library knows about optax optimizers. ``adapter.py`` makes one a ``Solver``."""
