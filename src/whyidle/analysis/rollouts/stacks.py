"""Reads from a sampled stack what part it could play in a rollout."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import IntFlag, auto

from whyidle.analysis.stacks.classify import direct_cause, is_in
from whyidle.analysis.stacks.hotspots import above_the_model
from whyidle.model.stack import Frame, Stack

_ENVIRONMENT_MODULES = (
    *("gymnasium", "gym", "pettingzoo", "dm_env", "dm_control", "envpool", "ale_py", "mujoco"),
    *("brax", "isaaclab", "isaacgym", "mlagents_envs", "procgen", "torchrl.envs", "tianshou.env"),
    "stable_baselines3.common.vec_env",
)
_TENSOR_MODULES = ("torch", "whyidle")
_ENVIRONMENT_WORDS = {"env", "envs", "venv", "environment", "environments"}
_SIMULATOR_WORDS = {"sim", "simulate", "simulator", "simulation", "physics", "emulator", "game"}
_REWARD_WORDS = {"reward", "rewards"}
_SCORING_WORDS = {"rm", "score", "scorer", "judge", "verifier", "grader"}
_LEARNING_WORDS = {"discount", "discounted", "returns", "normalize", "loss", "gae"}
_REPLAY_WORDS = {"replay", "buffer", "memory", "sample", "batch"}
_EVALUATION_WORDS = {"eval", "evaluate", "evaluation", "validate", "validation", "val", "test"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

Function = tuple[str | None, str]  # Its file or module, and its name.


class Sign(IntFlag):
    """What a stack shows."""

    ENVIRONMENT = auto()  # It is in an environment library, or in env.step().
    SIMULATOR = auto()  # What the loop calls is named as a simulator is.
    REWARD = auto()  # What the loop calls is named as a reward is.
    SCORER = auto()  # It is in a model that is called by the name of a reward model.
    REPLAY = auto()  # What the loop calls is named as a replay buffer is.
    EVALUATION = auto()  # It is in a function that is named for evaluating, and runs the model.
    CHORE = auto()  # It logs, saves or collects garbage.
    HELPER = auto()  # The loop has called code that is not torch's, and runs no model.
    TORCH = auto()  # It is in torch's own Python.
    FEEDBACK = auto()  # The line takes a model call's output, and makes that call's next input.
    MAKES_INPUT = auto()  # It makes a model call's input, and takes no call's output.
    FEEDS_UPDATE = auto()  # It takes a model call's output, and the update uses its result.
    MAKES_ITS_DATA = auto()  # A model call's output becomes its next input, and another call's.
    SUBPROCESS = auto()  # It talks to another process of the job.


def _words(names: Iterable[str]) -> set[str]:
    return {word.lower() for name in names for word in _WORD.findall(name)}


def _function_of(frame: Frame) -> Function:
    return frame.file or frame.module, frame.function


def _lines_by_function(frames: Iterable[Frame]) -> dict[Function, set[int]]:
    lines: dict[Function, set[int]] = {}
    for frame in frames:
        if not is_in([frame], _TENSOR_MODULES):
            lines.setdefault(_function_of(frame), set()).add(frame.line)
    return lines


class LoopReader:
    """Knows which functions call the models and which learn, and reads other stacks by that."""

    def __init__(self, around_calls: list[Frame], around_learning: list[Frame]) -> None:
        self._call_lines = _lines_by_function(around_calls)
        self._learning_lines = _lines_by_function(around_learning)
        self._evaluating = {
            (place, name)
            for place, name in self._call_lines.keys() - self._learning_lines.keys()
            if _words([name.rpartition(".")[2]]) & _EVALUATION_WORDS
        }
        names = {name for frame in around_calls for name in frame.function_uses | frame.uses}
        self.mentions_rewards = bool(_words(names) & _REWARD_WORDS)
        self.mentions_an_environment = bool(_words(names) & _ENVIRONMENT_WORDS)

    def line_of_the_loop(self, stack: Stack) -> str | None:
        """Return the line in the innermost function that runs a model, if that is the user's."""
        loop, _ = self._split(above_the_model(stack))
        if loop is None:
            return None
        return loop.where

    def _split(self, stack: Stack) -> tuple[Frame | None, Stack]:
        """Return the innermost frame that also runs a model, and the frames that it has called."""
        for depth in reversed(range(len(stack))):
            function = _function_of(stack[depth])
            if function in self._call_lines or function in self._learning_lines:
                return stack[depth], stack[depth + 1 :]
        return None, ()

    def signs_of(self, whole: Stack) -> Sign:
        stack = above_the_model(whole)
        signs = Sign(0)
        if any(_function_of(frame) in self._evaluating for frame in stack):
            signs |= Sign.EVALUATION
        if any(map(_steps_an_environment, stack)):
            signs |= Sign.ENVIRONMENT
        if direct_cause(stack):
            signs |= Sign.CHORE
        if is_in(stack[-1:], _TENSOR_MODULES):
            signs |= Sign.TORCH
        loop, called = self._split(stack)
        if loop is None:
            return signs
        if len(stack) < len(whole):
            if _words([loop.function, *loop.uses]) & (_REWARD_WORDS | _SCORING_WORDS):
                signs |= Sign.SCORER
            if any(f.line in f.feeds for f in stack) and any(map(self._feeds_another_call, stack)):
                signs |= Sign.MAKES_ITS_DATA
            return signs
        return signs | _signs_of_the_callee(called) | self._signs_of_the_data(loop, stack)

    def _feeds_another_call(self, frame: Frame) -> bool:
        others = self._call_lines.get(_function_of(frame), set()) - {frame.line}
        return bool(others & frame.feeds)

    def _signs_of_the_data(self, loop: Frame, stack: Stack) -> Sign:
        calls = self._call_lines.get(_function_of(loop), set())
        sources = calls & loop.fed_by
        if not sources:
            if calls & loop.feeds:
                return Sign.MAKES_INPUT
            return Sign(0)
        signs = Sign(0)
        if (sources - {loop.line}) & loop.feeds:  # A running total also feeds its own line.
            signs |= Sign.FEEDBACK
        for frame in stack:
            function = _function_of(frame)
            later_calls = self._call_lines.get(function, set()) - frame.fed_by
            updates = later_calls | self._learning_lines.get(function, set())
            if (updates - {frame.line}) & frame.feeds:
                signs |= Sign.FEEDS_UPDATE
        return signs


def names_an_environment_or_a_reward(stacks: Iterable[Stack]) -> bool:
    frames = {frame for stack in stacks for frame in stack}
    rewards = _words(frame.function for frame in frames) & _REWARD_WORDS
    return bool(rewards) or any(map(_steps_an_environment, frames))


def _steps_an_environment(frame: Frame) -> bool:
    if is_in([frame], _ENVIRONMENT_MODULES):
        return True
    owner, _, method = frame.function.rpartition(".")
    if method in ("step", "reset") and _words([owner]) & _ENVIRONMENT_WORDS:
        return True
    # The last word of a name says what it holds: `train_envs` does, and `env_steps` does not.
    last_words = _words(name.rpartition("_")[2] for name in frame.uses)
    return "step" in frame.uses and bool(last_words & _ENVIRONMENT_WORDS)


def _signs_of_the_callee(called: Stack) -> Sign:
    # A comprehension is part of its line.
    named = [frame for frame in called if not frame.function.endswith(">")]
    if not named or is_in(named[:1], _TENSOR_MODULES) or is_in(named, ("torch.distributions",)):
        return Sign(0)
    signs = Sign.HELPER
    words = _words(frame.function.rpartition("<locals>.")[2] for frame in named[:2])
    if words & (_SIMULATOR_WORDS | _ENVIRONMENT_WORDS):
        signs |= Sign.SIMULATOR
    elif words & _REWARD_WORDS and not words & _LEARNING_WORDS:
        signs |= Sign.REWARD
    elif words & _REPLAY_WORDS:
        signs |= Sign.REPLAY
    if is_in(named, ("multiprocessing",)):
        signs |= Sign.SUBPROCESS
    return signs
