"""The first two phases of a run, which ``fit``, ``Trainer.init`` and ``check`` share.

``datasets.py`` opens the data, and ``start.py`` builds the state. The other files serve those two.
"""
