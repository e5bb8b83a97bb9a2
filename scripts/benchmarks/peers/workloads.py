"""The three benchmark workloads, as plain NumPy arrays, shared by every peer."""

import numpy as np
from images import FASHION, read_images

# Every workload: softmax cross-entropy + 1e-3 * mean(logits^2), Adam(1e-3), reshuffled each epoch.
WORKLOADS = {
    "tabular": dict(batch=64, layers=(32, 64, 64, 10)),  # bound by dispatch
    "mlp": dict(batch=128, layers=(784, 256, 10)),  # bound by matmul and Adam
    "cnn": dict(batch=128, layers=None),  # conv3x3(16) pool conv3x3(32) pool dense(10)
}


def load(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (x, y); the row count is a multiple of the batch size."""
    if name == "tabular":
        rng = np.random.default_rng(0)
        x = rng.normal(size=(64_000, 32)).astype(np.float32)
        return x, (x @ rng.normal(size=(32, 10))).argmax(1).astype(np.int32)
    x, y = read_images(FASHION, "train")
    n = {"mlp": 59_904, "cnn": 12_800}[name]
    x = x[:n].astype(np.float32) / 255
    return (x.reshape(n, -1) if name == "mlp" else x[..., None]), y[:n]
