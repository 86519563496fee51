"""Whether first-token time and decode rate agree with the job's own stopwatch, on distilgpt2."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/generate.py"
LIMIT = 0.05


def main() -> int:
    errors = []
    print("| Prompt, words | Answer, tokens | First token, ms | Error | Decode, tokens/s | Error |")
    for words, tokens in ((1, 4), (30, 24), (500, 24)):
        with tempfile.TemporaryDirectory() as folder:
            job = EXAMPLE, f"--prompt-words={words}", f"--new-tokens={tokens}"
            command = sys.executable, "-m", "whyidle", "run", "--out", folder, *job
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            serving = json.loads(Path(folder, "final_summary.json").read_text())["serving"]
        laps = [json.loads(line) for line in output.splitlines()][1:]
        ttft_ms = 1000 * statistics.median(lap["ttft_s"] for lap in laps)
        rate = sum(lap["decoded"] for lap in laps) / sum(lap["decode_s"] for lap in laps)
        first, decode = (
            serving["ttft_ms"]["median"] / ttft_ms,
            serving["decode_tokens_per_s"] / rate,
        )
        errors += [first - 1, decode - 1]
        cells = (
            words,
            tokens,
            f"{ttft_ms:.1f}",
            f"{first - 1:+.1%}",
            f"{rate:.1f}",
            f"{decode - 1:+.1%}",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return 0 if max(map(abs, errors)) <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
