"""The callbacks, in the real frameworks and with real trackers."""

import csv
import sys

import pytest
from support.jobs import HAS_A_GPU_DRIVER, PRELUDE
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

if HAS_A_GPU_DRIVER:  # These jobs take a GPU if there is one, and CUDA does not survive a fork.
    pytestmark = pytest.mark.cold

STEP_MS = "whyidle/steps/time_ms/mean"


def events_in(folder):
    (file,) = folder.rglob("events.out.*")
    return EventAccumulator(str(file)).Reload()


def test_lightning_with_no_launcher_and_a_logger_that_fails(project):
    project.write(PRELUDE, """
        import lightning, pickle
        from lightning.pytorch import loggers
        from whyidle.callbacks.lightning import WhyidleCallback
        class Failing(loggers.Logger):
            name = version = "failing"
            def log_hyperparams(self, *args): pass
            def log_metrics(self, metrics, step):
                if any(name.startswith("whyidle") for name in metrics):
                    raise OSError("no space")
        class Learner(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model
            def training_step(self, x):
                return self.model(x).mean()
            def configure_optimizers(self):
                return sgd(self)
        lightning.Trainer(
            max_epochs=1, devices=1, log_every_n_steps=12, accumulate_grad_batches=2,
            enable_checkpointing=False, callbacks=[pickle.loads(pickle.dumps(WhyidleCallback()))],
            logger=[Failing(), loggers.CSVLogger("csv"), loggers.TensorBoardLogger("board")],
        ).fit(Learner(), batches(48))
    """)  # fmt: skip
    result = project.call(sys.executable, "train.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("logging to Failing failed") == 1
    (file,) = project.path.glob("csv/**/metrics.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert [row["step"] for row in rows] == ["11", "23"]
    assert rows[1]["whyidle/steps/timed_count"] in ("11", "12", "13")  # One may be sampled.
    kind = rows[1]["whyidle/verdict"].partition(":")[0]
    assert rows[1][f"whyidle/verdict/kind/{kind}"] == "1"
    events = events_in(project.path / "board")
    assert [event.step for event in events.Scalars(STEP_MS)] == [11, 23]
    assert len(events.Tensors("whyidle/verdict/text_summary")) == 2


def test_hugging_face_trainer_under_the_launcher(project):
    summary = project.train("""
        from transformers import Trainer, TrainingArguments
        from whyidle.callbacks.transformers import WhyidleCallback
        class Learner(nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).mean()}
        arguments = TrainingArguments(
            "out", max_steps=24, logging_steps=12, save_strategy="no", report_to="tensorboard"
        )
        trainer = Trainer(Learner(8, 8), arguments, train_dataset=[{"x": torch.ones(8)}] * 256)
        trainer.add_callback(WhyidleCallback(trainer))
        trainer.train()
    """)
    assert summary["steps"]["count"] == 24
    assert "failed" not in project.result.stderr
    events = events_in(project.path / "out")
    assert [event.step for event in events.Scalars(f"train/{STEP_MS}")] == [12, 24]
    assert len(events.Tensors("train/whyidle/verdict/text_summary")) == 2
