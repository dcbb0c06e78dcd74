"""Train with TRL from a stream on S3 with two CPU ranks, stop, and go on with one.

    pip install torch trl torchdata
    HFX_TEST_MINIO=PATH python -m tests.training_stream

It follows the recipe of docs/training.md, and checks that the model saw each row once. Then it
resumes a `StatefulDataLoader`. It is not part of the test suite, because those libraries are
large. Nothing is downloaded, and the ranks meet through a file and on loopback.
"""

import os
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from tests.support import loopback

ROWS, BATCH, STEPS_BEFORE_STOP = 768, 8, 16
WORDS = ["<end>", *"0123456789", "then"]


def train(url, home, workers):
    """One rank. It goes on from the last checkpoint if there is one, and else stops early."""
    import tokenizers
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint
    from trl import SFTConfig, SFTTrainer

    import hfx

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        meeting = (home / "meeting").as_uri()
        torch.distributed.init_process_group("gloo", meeting, world_size=ranks, rank=rank)
    checkpoint = get_last_checkpoint(home / "model")
    start = int(Path(checkpoint, "rows.txt").read_text()) if checkpoint else 0

    class CountRows(transformers.TrainerCallback):
        rows = start

        def on_step_end(self, args, state, control, **_):
            self.rows += args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            control.should_training_stop |= state.global_step == STEPS_BEFORE_STOP

        def on_save(self, args, state, control, **_):
            if args.should_save:
                folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
                (folder / "rows.txt").write_text(str(self.rows))

    class Watched(SFTTrainer):
        def training_step(self, model, inputs, *arguments, **options):
            with (home / f"seen-{ranks}-{rank}.txt").open("a") as file:
                for tokens in inputs["input_ids"][:, :3].tolist():
                    print("".join(WORDS[token] for token in tokens), file=file)
            return super().training_step(model, inputs, *arguments, **options)

    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, WORDS[0])
    (
        tokenizer := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    Watched(
        transformers.GPT2LMHeadModel(config),
        SFTConfig(
            str(home / "model"),
            max_steps=STEPS_BEFORE_STOP + (ROWS - 2 * BATCH * STEPS_BEFORE_STOP) // BATCH,
            per_device_train_batch_size=BATCH,
            dataloader_num_workers=workers,
            save_steps=STEPS_BEFORE_STOP,
            ignore_data_skip=True,
            learning_rate=1e-2,
            logging_steps=STEPS_BEFORE_STOP,
            use_cpu=True,
            bf16=False,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=hfx.stream(url, start=start, drop_last=True),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token=WORDS[0], pad_token=WORDS[0]
        ),
        callbacks=[CountRows()],
    ).train(checkpoint)


def launch(url, home, ranks, workers):
    command = [sys.executable, "-m", __spec__.name, url, home, str(workers)]
    shared = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(ranks)}
    settings = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
    processes = [
        subprocess.Popen(command, env=os.environ | s) for s in (settings if ranks > 1 else [{}])
    ]
    assert [each.wait() for each in processes] == [0] * ranks


def resume_a_stateful_loader(url):
    from torchdata.stateful_dataloader import StatefulDataLoader

    import hfx

    def loader():
        rows = hfx.stream(url).filter(lambda row: row["text"][4] != "7").map(lambda row: row)
        rows.set_epoch(1)
        return StatefulDataLoader(rows, BATCH, num_workers=2)

    whole, first, second = list(loader()), loader(), loader()
    seen = list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == whole
    print(f"A StatefulDataLoader went on exactly after 5 of {len(whole)} batches.")


def main(home):
    import hfx
    from tests.support import places, servers

    (home / "model").mkdir()
    with servers.s3(home) as client:
        url = places.S3(client, home).url
        hfx.save([{"text": " then ".join([" ".join(f"{n:03}")] * 2)} for n in range(ROWS)], url)
        launch(url, home, ranks=2, workers=2)
        launch(url, home, ranks=1, workers=4)
        resume_a_stateful_loader(url)
    seen = [list(map(int, path.read_text().split())) for path in sorted(home.glob("seen-*"))]
    print(
        f"The lone rank saw {len(seen[0])} rows, and the two before it {list(map(len, seen[1:]))}."
    )
    assert sorted(row for own in seen for row in own) == list(range(ROWS))
    print(f"Each of the {ROWS} rows was seen once.")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            loopback.confine(folder)
            os.environ["HF_HUB_OFFLINE"] = "1"
            main(Path(folder))
