"""Train a tiny model on an export, with `transformers.Trainer` and two `DataLoader` workers.

    pip install torch transformers accelerate
    python -m tests.training

It is not part of the test suite, because those libraries are large. Nothing is downloaded.
"""

import os
import tempfile
from pathlib import Path

from tests.support import loopback

ROWS, LENGTH, VOCABULARY, STEPS = 20_000, 32, 64, 30


def main(home):
    import datasets
    import numpy as np
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    import hfx

    # Each row counts upwards, which a model learns in a few steps.
    ids = (np.random.default_rng(0).integers(0, VOCABULARY, (ROWS, 1)) + range(LENGTH)) % VOCABULARY
    rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids, "unused": range(ROWS)})
    hfx.save(rows.with_format("torch"), home / "export", num_shards=4)
    opened = hfx.load_from_disk(home / "export")
    spawned = torch.utils.data.DataLoader(opened, 8, num_workers=2, multiprocessing_context="spawn")
    assert np.array_equal(next(iter(spawned))["input_ids"], ids[:8])

    halves = opened.train_test_split(64, seed=0)
    sizes = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    trainer = Trainer(
        GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)),
        TrainingArguments(
            str(home / "model"),
            max_steps=STEPS,
            learning_rate=1e-2,
            dataloader_num_workers=2,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        ),
        train_dataset=halves["train"],
        eval_dataset=halves["test"],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    files = [file for file in Path(datasets.config.HF_DATASETS_CACHE).rglob("*") if file.is_file()]
    cached = sum(file.stat().st_size for file in files)
    print(f"Loss {before:.2f} -> {after:.2f}. The cache holds {cached:,} bytes of row numbers.")
    assert after < before / 2
    assert cached < 10 * ROWS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        loopback.confine(folder)
        os.environ["HF_HUB_OFFLINE"] = "1"
        main(Path(folder))
