"""Fine-tune distilgpt2 on the Python language reference: an ordinary Hugging Face script.

The text comes with Python. The model, 350 MB, is downloaded from the Hugging Face Hub.
"""

import argparse
import math
import random
import tempfile
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"
LENGTH, HELD_OUT = 64, 4


def passages(tokenizer):
    """Shuffled runs of tokens. Several topics share paragraphs, and each is taken once."""
    paragraphs = {" ".join(each.split()): None for text in topics.values() for each in text.split("\n\n")}
    ids = [token for row in tokenizer([f"{each}\n" for each in paragraphs]).input_ids for token in row]
    rows = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
    random.Random(0).shuffle(rows)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps

    data = passages(AutoTokenizer.from_pretrained(MODEL))
    with tempfile.TemporaryDirectory() as checkpoints:
        arguments = TrainingArguments(
            checkpoints,
            max_steps=steps,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=5e-5,
            logging_steps=5,
            save_only_model=True,
            report_to=[],
        )
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        trainer = Trainer(model, arguments, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT])
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"perplexity {math.exp(before):.1f} -> {math.exp(after):.1f}")


if __name__ == "__main__":
    main()
