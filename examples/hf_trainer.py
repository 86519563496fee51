"""Fine-tune distilgpt2 with Hugging Face Trainer, on the help text that ships with Python."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from stopwatch import Stopwatch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

TOKENS = 64


class Timing(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.stopwatch.step_done()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--stopwatch", type=Path, help="where to save the time of each step")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, TOKENS, TOKENS)]

    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        model = AutoModelForCausalLM.from_pretrained(options.model)
        Trainer(model, arguments, train_dataset=rows, callbacks=[Timing(stopwatch)]).train()
    stopwatch.finish(options.stopwatch)


if __name__ == "__main__":
    main()
