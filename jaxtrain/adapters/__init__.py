"""Wrap models from other libraries as a ``Model``. Each library is imported on first use."""
