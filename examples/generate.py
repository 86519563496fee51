"""Generates text with distilgpt2, and times each request with a streamer of its own."""

import argparse
import json
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


class Stopwatch:
    """generate() hands a streamer the prompt, and then each token."""

    def __init__(self):
        self.began_s, self.laps_s = time.perf_counter(), []

    def put(self, tokens):
        self.laps_s.append(time.perf_counter())

    def end(self):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--requests", type=int, default=12)
parser.add_argument("--prompt-words", type=int, default=30)
parser.add_argument("--new-tokens", type=int, default=24)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), options.new_tokens)
for request in range(options.requests):
    stopwatch = Stopwatch()
    inputs = tokenizer(f"Story {request}:" + " word" * options.prompt_words, return_tensors="pt")
    model.generate(**inputs, **lengths, streamer=stopwatch, pad_token_id=tokenizer.eos_token_id)
    _, first_s, *later_s = stopwatch.laps_s
    times = {"ttft_s": first_s - stopwatch.began_s, "decode_s": later_s[-1] - first_s}
    print(json.dumps({**times, "decoded": len(later_s)}))
