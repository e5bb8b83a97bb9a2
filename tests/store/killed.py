"""A sharded run with a frozen base, which `in_bucket.py` starts in another process and kills."""

import time

import jax
import numpy as np

import jaxtrain as jt
from jaxtrain.store import lock
from tests import support as s


def fit(**options):
    params = {"base": np.sin(np.arange(4 * 4096.0)).reshape(4, -1), "head": np.zeros((4096, 3))}
    model = jt.from_function(lambda p, x: x @ p["base"] @ p["head"] / 4096, params)
    trainer = s.classifier(model.freeze(lambda path, array: path == "base"))
    options |= {"batch_size": 16, "valid": s.classes(16), "devices": jax.devices()}
    return s.fit(trainer, s.classes(48), epochs=3, shard_params=True, **options)


def main(url):
    def wait(event):
        while jt.load(url).step < 5:
            time.sleep(0.1)
        print("waiting", flush=True)
        time.sleep(600)

    lock.RENEW_SECONDS = 0.2
    pause = jt.Callback(on_step=wait, every=7, writes=True)
    fit(run_dir=url, checkpoint_every=5, callbacks=[pause])
