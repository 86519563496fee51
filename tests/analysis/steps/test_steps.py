"""Steps are found, and counted exactly, in unedited loops."""

import pytest
from support.jobs import phases

TRAINING = {"input", "forward", "backward", "optimizer", "residual"}

# Each takes 12 steps. With it: the samples in a step, and the phases that must be seen.
LOOPS = {
    "plain, over epochs": (4, TRAINING, """
        optimizer, loader = sgd(), batches(4, shuffle=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        for epoch in range(3):
            for x in loader:
                optimizer.zero_grad()
                nn.MSELoss()(model(x), x).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                schedule.step()
    """),
    "workers": (4, TRAINING, """
        class Augmented(Dataset):
            def __len__(self): return 24
            def __getitem__(self, index): return nn.Linear(8, 8)(torch.ones(8)).detach()
        optimizer = sgd()
        loader = DataLoader(Augmented(), batch_size=4, num_workers=2, persistent_workers=True)
        for epoch in range(2):
            for x in loader:
                model(x).sum().backward()
                optimizer.step()
    """),
    "gradient accumulation": (12, TRAINING, """
        optimizer = sgd()
        for i, x in enumerate(batches(36)):
            model(x).sum().backward()
            if i % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    """),
    "accumulation with no loader": (8, TRAINING - {"input"}, """
        optimizer, criterion = sgd(), nn.MSELoss()
        for step in range(12):
            for micro in range(2):
                x = torch.randn(4, 8)
                criterion(model(x), x).backward()
            optimizer.step()
    """),
    "GAN": (4, TRAINING, """
        critic = nn.Linear(8, 1)
        for_critic, for_model = sgd(critic), sgd()
        for real in batches(12):
            critic(real).mean().backward()
            fake = model(torch.randn(4, 8))
            critic(fake.detach()).mean().backward()
            for_critic.step()
            critic(fake).mean().backward()
            for_model.step()
    """),
    "GAN whose generator trains every third batch": (4, TRAINING, """
        critic = nn.Linear(8, 1)
        for_critic, for_model = sgd(critic), sgd()
        for i, real in enumerate(batches(12)):
            if i % 3 == 0:
                critic(model(real)).mean().backward()
                for_model.step()
            mixed = real.clone().requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            slope.norm().backward()
            for_critic.step()
    """),
    "GAN whose critic trains thrice on a batch": (4, TRAINING, """
        critic = nn.Linear(8, 1)
        for_critic, for_model = sgd(critic), sgd()
        for real in batches(12):
            for _ in range(3):
                critic(real).mean().backward()
                for_critic.step()
            critic(model(real)).mean().backward()
            for_model.step()
    """),
    "two optimizers, no loader": (4, TRAINING - {"input"}, """
        optimizers = sgd(model[0]), sgd(model[3])
        for step in range(12):
            model(torch.randn(4, 8)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    """),
    "one optimizer after another": (4, TRAINING, """
        for optimizer in (sgd(model[3]), sgd()):
            for x in batches(6):
                model(x).sum().backward()
                optimizer.step()
    """),
    "optimizers that alternate in blocks": (4, TRAINING - {"input"}, """
        for optimizer in [sgd(model[0]), sgd(model[3])] * 2:
            for step in range(3):
                with torch.no_grad():
                    model(torch.randn(1, 8))
                model(torch.randn(4, 8)).sum().backward()
                optimizer.step()
    """),
    "packed batches": (4, TRAINING, """
        optimizer = sgd()
        for x in DataLoader(torch.randn(48, 3, 8), 4, collate_fn=lambda r: torch.cat(r)[None]):
            model(x).sum().backward()
            optimizer.step()
    """),
    "an optimizer that calls its parent": (4, TRAINING, """
        class Own(torch.optim.SGD):
            def step(self): super().step()
        sgd()
        optimizer = Own(model.parameters())
        for x in batches(12):
            model(x).sum().backward()
            optimizer.step()
    """),
    "LBFGS": (4, TRAINING, """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        for x in batches(12):
            def closure():
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), x)
                loss.backward()
                return loss
            optimizer.step(closure)
    """),
    "GradScaler skips steps": (4, TRAINING, """
        optimizer, scaler = sgd(), torch.amp.GradScaler("cpu", init_scale=64)
        for i, x in enumerate(batches(12)):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * (float("inf") if i in (0, 4, 5, 11) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4
    """),
    "activation checkpointing": (4, TRAINING, """
        from torch.utils.checkpoint import checkpoint
        optimizer = sgd()
        for i, x in enumerate(batches(12)):
            checkpoint(model, x.requires_grad_(), use_reentrant=i % 2 == 0).sum().backward()
            optimizer.step()
    """),
    "a compiled model": (4, TRAINING, """
        optimizer, fast = sgd(), torch.compile(model, backend="aot_eager", fullgraph=True)
        for x in batches(12):
            fast(x).sum().backward()
            optimizer.step()
    """),
    "a compiled step": (4, TRAINING, """
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile(backend="aot_eager")
        def train(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        for x in batches(12):
            train(x)
    """),
    "a compiled step, accumulating, no loader": (8, TRAINING - {"input"}, """
        optimizer = torch.optim.Adam(model.parameters())
        loss = torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)
        update = torch.compile(optimizer.step, backend="eager")
        for step in range(12):
            for micro in range(2):
                loss(torch.randn(4, 8)).backward()
            update()
    """),
    "updates by hand, no modules": (4, TRAINING - {"optimizer"}, """
        weight = torch.randn(8, 8, requires_grad=True)
        for x in batches(12):
            (x @ weight).sum().backward()
            with torch.no_grad():
                weight -= 0.01 * weight.grad
    """),
    "validation between steps": (4, TRAINING, """
        optimizer = sgd()
        def validate():
            model.eval()
            with torch.no_grad():
                for x in batches(20):
                    model(x)
            model.train()
        for epoch in range(3):
            validate()
            for x in batches(4):
                model(x).sum().backward()
                optimizer.step()
        validate()
    """),
    "training on another thread": (4, TRAINING, """
        import threading
        def train():
            optimizer = sgd()
            for x in batches(12):
                model(x).sum().backward()
                optimizer.step()
        model(torch.randn(4, 8))
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    """),
    "a bad sample is skipped": (4, TRAINING, """
        class Flaky(Dataset):
            def __len__(self): return 56
            def __getitem__(self, index):
                if index in (9, 30): raise OSError("unreadable")
                return torch.ones(8)
        optimizer, loader = sgd(), iter(DataLoader(Flaky(), batch_size=4))
        for _ in range(len(loader)):
            try:
                x = next(loader)
            except OSError:
                continue
            model(x).sum().backward()
            optimizer.step()
    """),
    "batches kept by itertools.cycle": (4, TRAINING, """
        import itertools
        optimizer = sgd()
        for step, x in zip(range(12), itertools.cycle(batches(8))):
            model(x).sum().backward()
            optimizer.step()
    """),
    "time-major batches": (4, TRAINING, """
        optimizer = sgd()
        for x in DataLoader(torch.randn(48, 3, 8), 4, collate_fn=lambda rows: torch.stack(rows, 1)):
            model(x).sum().backward()
            optimizer.step()
    """),
    "inference on a loader": (4, {"input", "forward", "residual"}, """
        with torch.inference_mode():
            for x in batches(12):
                for token in range(3):
                    x = model(x)
    """),
    "inference with two models, no loader": (4, {"forward", "residual"}, """
        encoder = nn.Linear(8, 8)
        nn.Linear(8, 8)(torch.randn(1, 8))
        with torch.no_grad():
            for request in range(12):
                nn.Softmax(1)(model(model(encoder(torch.randn(4, 8)))))
    """),
    "inference by a compiled function": (4, {"forward", "residual"}, """
        predict = torch.compile(lambda x: model(x).argmax(1), backend="eager", fullgraph=True)
        with torch.no_grad():
            for request in range(12):
                predict(torch.randn(4, 8))
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_steps_are_counted_exactly(quick, name):
    samples, seen, source = LOOPS[name]
    summary = quick(source)
    steps = summary["steps"]
    assert steps["count"] == 12
    assert set(phases(summary)) == seen
    assert sum(phases(summary).values()) == pytest.approx(steps["time_ms"]["mean"])
    assert steps["samples_per_s"] * steps["time_ms"]["mean"] / 1000 == pytest.approx(samples)
    assert [rank["steps"] for rank in summary["ranks"]] == [steps]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_that_trains_reports_for_itself(project, method):
    summary = project.train(f"""
        def train():
            optimizer = sgd()
            for x in batches(12):
                model(x).sum().backward()
                optimizer.step()
        if __name__ == "__main__":
            for x in batches(30):
                model(x)
            child = torch.multiprocessing.get_context("{method}").Process(target=train)
            child.start()
            child.join()
    """)
    assert [rank["steps"]["count"] for rank in summary["ranks"]] == [12]
