"""The hand-written loops that the benchmark compares with, and their workloads."""
