"""The fine-tuning script, on a tiny GPT-2 of random weights."""

import importlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import support as s

WIDTH, WORDS = 8, ["?", "the", "a", "of", "is", "to", "and", "in", "that", "be"]


def write_model(folder):
    rng = np.random.default_rng(0)
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (48, WIDTH)}
    for name, (inputs, outputs) in {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }.items():
        shapes[f"h.0.{name}.weight"] = inputs * WIDTH, outputs * WIDTH
        shapes[f"h.0.{name}.bias"] = (outputs * WIDTH,)
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes[f"{name}.weight"] = shapes[f"{name}.bias"] = (WIDTH,)
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(
        {f"transformer.{name}": a for name, a in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"n_embd": WIDTH, "n_layer": 1, "n_head": 2}))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return weights


@pytest.mark.usefixtures("standard_dtypes", "standard_ranks")
def test_adapters_learn_and_resume_while_the_base_stays(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(s.ROOT / "scripts" / "examples")
    weights, script = write_model(tmp_path), importlib.import_module("finetune")
    arguments = ["--model", str(tmp_path), "--run-dir", str(tmp_path / "run"), "--rows", "16"]
    first, second = (script.main([*arguments, "--epochs", epochs]) for epochs in "25")
    assert second.history["seconds"][:2] == first.history["seconds"]
    perplexity, divergence = (second.validations[f"valid/{name}"] for name in ("perplexity", "kl"))
    assert perplexity[-1] < perplexity[2] < perplexity[0]
    assert divergence[0] == 0 < divergence[-1]
    s.assert_same(second.model.unwrap()["base"], weights)
