"""The first fix that whyidle advises for each program, as a flag or an edit of one line."""

import re
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """A substitution in one line of a file, whose number holds at the pinned commit."""

    file: str
    line: int
    pattern: str
    replacement: str


@dataclass(frozen=True)
class Fix:
    """How to follow one piece of advice."""

    advice: str  # A pattern that the verdict's fix must start with.
    label: str
    arguments: str = ""
    edits: tuple[Edit, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)

    def apply(self, folder: Path) -> None:
        for edit in self.edits:
            path = folder / edit.file
            lines = path.read_text().splitlines(keepends=True)
            lines[edit.line - 1], count = re.subn(
                edit.pattern, edit.replacement, lines[edit.line - 1]
            )
            if count != 1:
                raise ValueError(f"{edit.file}:{edit.line} does not match {edit.pattern} once")
            path.write_text("".join(lines))


_ONE_WORKER = r"DataLoader\(num_workers=1, persistent_workers=True\) at \S+, and OMP_NUM_THREADS=1"
_KEEP_KEYS_AND_VALUES = (
    "        k, v = self.past = [torch.cat([old[:, :, -63:], new], 2) "
    "for old, new in zip(getattr(self, 'past', (k[:, :, :0],) * 2), (k, v))]"
)

FIXES: dict[str, tuple[Fix, ...]] = {
    "vae": (
        Fix(
            _ONE_WORKER,
            "One worker, one thread",
            edits=(Edit("main.py", 40, r"\)$", ", num_workers=1, persistent_workers=True)"),),
            environment={"OMP_NUM_THREADS": "1"},
        ),
        Fix(
            "The cores are full, so do less work per sample: decode",
            "Decode once",
            edits=(
                Edit("main.py", 38, "datasets", "list(datasets"),
                Edit("main.py", 39, ",$", "),"),
            ),
        ),
    ),
    "tiny_diffusion": (
        Fix("Validate a quarter as often", "Sample a quarter as often", "--save_images_step 4"),
    ),
    "mingpt_adder": (
        Fix(
            "Validate a quarter as often",
            "Validate a quarter as often",
            edits=(Edit("projects/adder/adder.py", 187, "% 500", "% 2000"),),
        ),
    ),
    "ppo": (
        Fix(
            "Act for 16 environments in place of 4",
            "16 environments",
            "--num-envs 16 --num-steps 32",
        ),
    ),
    "dqn": (
        Fix(
            "Act for 4 environments in place of 1",
            "4 environments",
            # Its schedules count turns of the loop, and each turn now makes four transitions.
            "--num-envs 4 --total-timesteps 25000 --learning-starts 2500 "
            "--target-network-frequency 125",
            (
                Edit("cleanrl/dqn.py", 113, "== 1", ">= 1"),
                Edit("cleanrl/dqn.py", 157, "$(?=\n)", " n_envs=args.num_envs,"),
                Edit("cleanrl/dqn.py", 195, "%.*:", "% 5 in (0, 2):"),
            ),
        ),
    ),
    "nanogpt_sample": (
        Fix(
            "Keep each layer's keys and values",
            "A KV cache",
            edits=(
                Edit("model.py", 316, "idx_cond", "idx[:, -1:]"),
                Edit("model.py", 314, "idx_cond = .*", "self.start = min(idx.size(1), 64) - 1"),
                Edit("model.py", 174, "0, t,", "self.start, self.start + t,"),
                Edit("model.py", 64, "is_causal=True", "is_causal=False"),
                Edit("model.py", 60, "^", _KEEP_KEYS_AND_VALUES),
            ),
        ),
    ),
    "makemore": (
        Fix(
            "Leave the samples unpadded",
            "Pad to the longest row",
            edits=(
                Edit(
                    "makemore.py",
                    677,
                    "= batch",
                    "= (t[:, : (batch[1] != -1).sum(1).max()].contiguous() for t in batch)",
                ),
            ),
        ),
    ),
    "actor_critic": (
        Fix(
            "Act for 4 environments in place of 1",
            "4 environments",
            edits=(
                Edit("actor_critic.py", 28, r"make\(.*", "vector.make('CartPole-v1', 4, False)"),
                Edit("actor_critic.py", 92, "item", "numpy"),
                Edit("actor_critic.py", 111, r"\(returns", "(np.float32(returns)"),
                Edit("actor_critic.py", 115, r"item\(", "detach().squeeze("),
                Edit("actor_critic.py", 121, r"torch.*\]\)", "R[:, None]"),
                Edit("actor_critic.py", 159, "= reward", "= reward.mean()"),
                # Its episodes average 44 transitions.
                Edit("actor_critic.py", 160, "if .*:", "if t == 11:"),
                Edit("actor_critic.py", 174, "if .*:", "if False:"),  # No episode ends the job.
            ),
        ),
    ),
    "timm_validate": (Fix(r"DataLoader\(num_workers=1\)", "One worker", "--workers 1"),),
}


def find_fix(program: str, advice: str) -> Fix | None:
    """Return the fix that follows this advice, if one has been written."""
    return next((fix for fix in FIXES.get(program, ()) if re.match(fix.advice, advice)), None)
