"""Rollouts are told from validation, sampling and unrolled models, and their time is shared out."""

import pytest
from support.jobs import phases

# A call takes 1 ms whatever its batch, and a backward pass 2 ms. No name here hints at an agent.
SETUP = """
    net, x, data = Net(3), torch.ones(1, 8), torch.ones(32, 8)
    def work(ms, *inputs, pause=spend):
        pause(ms)
        return torch.ones(1, 8)
"""

ON_POLICY = """
    x = torch.ones({rows}, 8)
    for iteration in range(4):
        seen = []
        for _ in range(32 // {rows}):
            with torch.no_grad():
                chosen = net(x).argmax(1)  # policy
            x = {work}.expand({rows}, 8)  # environment
            seen.append(x)
        for rows in torch.cat(seen).chunk(4):
            learn(net, net(rows))
"""

# Each has its cause, and the milliseconds that it takes in a step. The last step is not timed.
AGENTS = {
    "on-policy": ("environment", 160 * 3 / 11, ON_POLICY.format(rows=1, work="work(5, chosen)")),
    "on-policy, with an environment that takes no time": (
        "policy", 32 * 3 / 11, ON_POLICY.format(rows=1, work="work(0, chosen)"),
    ),
    "on-policy, in functions, with a copy that acts": ("environment", 64 * 4 / 7, """
        actor = Net(3)
        def collect_some(x):
            seen = []
            for _ in range(16):
                with torch.no_grad():
                    chosen = actor(x)
                x = work(4, chosen, pause=block)  # blame
                seen.append(x)
            return torch.cat(seen)
        for iteration in range(5):
            rows = collect_some(x)
            for epoch in range(2):
                learn(net, net(rows))
    """),
    "acting calls that are all learned from": ("environment", 60, """
        for episode in range(8):
            outputs = []
            for _ in range(12):
                output = net(x)
                outputs.append(output.log_softmax(1))
                x = work(5, output.argmax())  # blame
            learn(net, torch.cat(outputs))
    """),
    "off-policy, acting with gradients": ("environment", 12, """
        for step in range(12):
            for _ in range(4):
                net(x).argmax()
                work(3)  # blame
            learn(net, net(data))
    """),
    "off-policy, one action, a replay buffer and a target network": ("environment", 12, """
        target = Net(3)
        class Replay:
            def sample(self):
                spend(1)
                return data
        replay = Replay()
        for step in range(30):
            chosen = 0
            if step > 12:
                with torch.no_grad():
                    chosen = net(x).argmax()
            x = work(12, chosen)  # blame
            if step > 8:
                rows = replay.sample()
                with torch.no_grad():
                    goal = target(rows)
                learn(net, net(rows) - goal)
    """),
    "off-policy, acting on a bare vector": ("environment", 20, """
        state = torch.ones(8)
        for step in range(12):
            with torch.no_grad():
                chosen = net(state).argmax()
            state = work(20, chosen)[0]  # blame
            learn(net, net(data))
    """),
    "off-policy, on a bare vector only after learning has begun": ("environment", 20, """
        state, chosen = torch.ones(8), 0
        for step in range(20):
            if step > 5:
                with torch.no_grad():
                    chosen = net(state).argmax()
            state = work(20, chosen)[0]  # blame
            learn(net, net(data[:16]))
    """),
    "acting at random throughout": ("environment", 20, """
        class World:
            def step(self): spend(20)
        env = World()
        for step in range(12):
            env.step()  # blame
            learn(net, net(data))
    """),
    "a decode loop and a slow reward": ("reward", 40, """
        for step in range(8):
            text = torch.ones(4, 1, 8)
            with torch.no_grad():
                for _ in range(6):
                    text = torch.cat([text, net(text)[:, -1:]], 1)
            marks = work(40, text, pause=block)  # blame
            learn(net, net(text) * marks)
    """),
    "a reward model, and a reference model that is none": ("reward", 30, """
        reward_model, reference = Net(90), Net(6)
        for step in range(8):
            with torch.no_grad():
                for _ in range(6):
                    data = net(data)
                marks = reward_model(data)  # blame
                prior = reference(data)
            learn(net, (net(data) - prior) * marks)
    """),
    "generating for two updates at a time": ("policy", 20 * 5 / 9, """
        def reward(text):
            return text.mean()
        def train():
            for prompts in batches(6):
                with torch.no_grad():
                    for _ in range(20):
                        prompts = net(prompts)  # blame
                advantage = reward(prompts)
                for _ in range(2):
                    learn(net, net(prompts) * advantage)
        train()
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", AGENTS)
def test_each_shape_of_loop_has_its_cause_line_and_cost(virtual, name):
    cause, lost_ms, source = AGENTS[name]
    job = virtual(SETUP, source.replace(f"# {cause}", "# blame"))
    report = job.report
    verdict = report["verdict"]
    assert (verdict["kind"], verdict["cause"]) == ("ROLLOUT_BOUND", cause)
    assert {finding["kind"] for finding in report["findings"]} == {"ROLLOUT_BOUND"}
    assert verdict["where"] == job.line()
    assert verdict["lost_ms_per_step"] == pytest.approx(lost_ms, rel=0.06)
    assert report["steps"]["validation_ms"] is None
    assert sum(phases(report).values()) == pytest.approx(report["steps"]["time_ms"]["mean"])


VALIDATING = """
    for step in range(24):
        if step % 6 == 0:
            with torch.no_grad():
                for x in {rows}:
                    {body}
        out = net(data)
        learn(net, out)
"""

# Each has the verdict that it must keep.
LOOK_ALIKES = {
    "one sample at a time, with a slow metric": (
        "RESIDUAL_HEAVY validation",
        VALIDATING.format(rows="data[:12, None]", body="out = net(x); out = work(5, out)"),
    ),
    "a loader, with a slow metric": (
        "RESIDUAL_HEAVY validation",
        VALIDATING.format(rows="batches(12)", body="work(5, net(x))"),
    ),
    "sampling now and then": ("RESIDUAL_HEAVY validation", """
        for step in range(24):
            if step % 6 == 0:
                text = torch.ones(1, 1, 8)
                with torch.no_grad():
                    for _ in range(20):
                        text = torch.cat([text, net(text)[:, -1:]], 1)
            learn(net, net(data))
    """),
    "offline training that is scored in an environment": ("RESIDUAL_HEAVY validation", """
        class Env:
            def step(self, action): return work(5)
        @torch.no_grad()
        def evaluate(env, x):
            for _ in range(12):
                x = env.step(net(x))
        for step in range(24):
            if step % 6 == 0:
                evaluate(Env(), x)
            learn(net, net(data))
    """),
    "a model that is unrolled by hand": ("COMPUTE_BOUND", """
        def gate(state):
            compute(0.5)
            return state.tanh()
        for step in range(8):
            state = data
            for _ in range(12):
                state = gate(net(state))
            learn(net, state)
    """),
    "a teacher that is called for each view": ("COMPUTE_BOUND", """
        teacher = Net(9)
        for step in range(8):
            with torch.no_grad():
                goal = sum(teacher(data) for view in range(4))
            learn(net, net(data) - goal)
    """),
    "boundary terms on a few points": ("COMPUTE_BOUND", """
        for step in range(8):
            edges = sum(net(x).square().mean() for edge in range(4))
            learn(net, net(data) + edges)
    """),
    "micro-batches of simulated data": ("INPUT_BOUND preprocessing", """
        def simulate(): return work(5)
        for step in range(8):
            loss = 0
            for micro in range(4):
                x = simulate()
                loss = loss + net(x)
            learn(net, loss)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_other_repeated_calls_are_no_rollouts(virtual, name):
    verdict, source = LOOK_ALIKES[name]
    assert virtual(SETUP, source).said == [verdict]


@pytest.mark.parametrize(
    ("cause", "before", "after"),
    [
        ("policy", "work(0.2, chosen)", "work(0.8, chosen)"),
        ("environment", "work(5, chosen, pause=block)", "work(5, chosen, pause=block)"),
    ],
)
def test_four_times_the_environments_gain_what_was_forecast(virtual, cause, before, after):
    slow = virtual(SETUP, ON_POLICY.format(rows=1, work=before))
    fixed = virtual(SETUP, ON_POLICY.format(rows=4, work=after))
    verdict = slow.verdict
    assert (verdict["cause"], verdict["where"]) == (cause, slow.line(f"# {cause}"))
    assert "4 environments in place of 1" in verdict["fix"]
    assert verdict["fix_speedup"] == pytest.approx(slow.step_ms / fixed.step_ms, rel=0.1)
    steps = slow.report["steps"]
    assert (steps["count"], steps["warmup_count"]) == (16, 4)


# As much of transformers as its hook needs.
GENERATE = """
    import types
    from whyidle.probe.hooks import generation
    class Criteria:
        def __call__(self, tokens): pass
    class Writer:
        @torch.no_grad()
        def generate(self):
            for length in range(1, 21):
                net(data)
                Criteria()(torch.ones(32, length))
            return data
    generation._hook_generation(
        types.SimpleNamespace(GenerationMixin=Writer, StoppingCriteriaList=Criteria)
    )
    for step in range(16):
        if step % {period} == 0:
            text = Writer().generate()
        learn(net, net(data))
"""


@pytest.mark.parametrize(
    ("period", "verdict"), [(1, "ROLLOUT_BOUND policy"), (4, "RESIDUAL_HEAVY validation")]
)
def test_generate_with_no_reward_is_a_rollout_only_before_each_update(virtual, period, verdict):
    assert virtual(SETUP, GENERATE.format(period=period)).said == [verdict]


def test_an_agents_evaluation_and_checkpoints_keep_their_own_findings(virtual):
    job = virtual(SETUP, """
        class Env:
            def step(self, action): return work(4)
        @torch.no_grad()
        def evaluate(env, x):
            for _ in range(32):
                x = env.step(net(x))
        def keep():
            torch.save(net.state_dict(), "state.pt")
            block(200)
        env = Env()
        for iteration in range(5):
            for _ in range(32):
                with torch.no_grad():
                    x = env.step(net(x))
            for _ in range(2):
                learn(net, net(data))
            evaluate(env, x)
            keep()
    """)  # fmt: skip
    causes = {"ROLLOUT_BOUND environment", "RESIDUAL_HEAVY validation", "RESIDUAL_HEAVY checkpoint"}
    assert set(job.said) == causes


def test_gymnasiums_steps_are_timed_once_and_still_pickle(virtual):
    job = virtual(SETUP, """
        import pathlib, pickle, sys
        pathlib.Path("gymnasium.py").write_text('''if True:
            from types import SimpleNamespace
            class TimeLimit:
                def step(self, pause): pause(1)
            class SyncVectorEnv:
                def step(self, pause): return [TimeLimit().step(pause) for _ in range(4)]
            vector = SimpleNamespace(SyncVectorEnv=SyncVectorEnv)
            wrappers = SimpleNamespace(TimeLimit=TimeLimit)
        ''')
        sys.path.insert(0, ".")
        import gymnasium
        world = gymnasium.SyncVectorEnv()
        assert pickle.loads(pickle.dumps(type(world).step)) is type(world).step
        for step in range(12):
            world.step(spend)  # blame
            learn(net, net(data))
    """)  # fmt: skip
    assert (job.said, job.verdict["where"]) == (["ROLLOUT_BOUND environment"], job.line())
    assert job.verdict["lost_ms_per_step"] == pytest.approx(4)
    assert job.report["steps"]["spans_ms"] == {"environment": pytest.approx(4)}


def test_on_a_device_reading_the_action_back_is_no_second_finding(virtual):
    job = virtual("""
        net, x = Net(3, "sim"), torch.ones(1, 8)
        class Env:
            def step(self, action):
                spend(5)
                return x
        env = Env()
        for iteration in range(5):
            for _ in range(16):
                with torch.no_grad():
                    action = net(x.to("sim")).cpu()
                x = env.step(action)  # blame
            for _ in range(2):
                learn(net, net(torch.ones(16, 8).to("sim")))
    """)
    causes = [said for said in job.said if said.partition(" ")[0].endswith(("BOUND", "HEAVY"))]
    assert (causes, job.verdict["where"]) == (["ROLLOUT_BOUND environment"], job.line())
