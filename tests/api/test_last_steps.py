"""whyidle.summary(last_steps=), and the reports that the callbacks log."""

CHANGING = """
    import pytest, whyidle
    net = Net(30)
    def train(steps, input_ms, pause_ms=0):
        for step in range(steps):
            spend(pause_ms * (step == 0))
            with whyidle.span("input"):
                block(input_ms)
            learn(net, net(torch.ones(4, 8)))
"""


def test_the_summary_of_the_last_steps(virtual):
    virtual(CHANGING, """
        train(90, input_ms=1)
        train(12, input_ms=40)
        for last_steps in (5, 12):
            last = whyidle.summary(last_steps=last_steps)
            assert last["whyidle/steps/time_ms/mean"] == pytest.approx(70)
            assert last["whyidle/steps/timed_count"] == last_steps - 1
            assert last["whyidle/steps/count"] == 102
            assert last["whyidle/verdict/kind/INPUT_BOUND"] == 1
        whole = whyidle.summary()
        assert whole["whyidle/steps/time_ms/mean"] < 40
        assert whyidle.summary(last_steps=1000) == whole
        assert whyidle.summary(last_steps=0) == {}
        train(20, input_ms=1)
        assert "whyidle/verdict/kind/COMPUTE_BOUND" in whyidle.summary(last_steps=20)
    """)  # fmt: skip


def test_each_step_is_in_one_log_and_logs_keep_to_their_share_of_the_time(virtual):
    virtual(CHANGING, """
        from whyidle.callbacks import reporter
        from whyidle.probe.recorder import recorder
        reporter._monotonic = lambda: recorder.clock_ns() / 1e9
        logging, entries, step = reporter.Reporter(), [], 0
        logging.start()
        def stretch(input_ms, pause_ms=0, log=entries.append):
            global step
            train(20, input_ms, pause_ms)
            step += 20
            logging.log_if_due(step, log, is_last=False)
            return entries[-1].numbers
        stretch(1)
        slow = stretch(40)
        assert slow["whyidle/steps/timed_count"] == 20
        assert entries[-1].verdict.startswith("INPUT_BOUND: ")
        assert (slow["whyidle/verdict/kind/COMPUTE_BOUND"], len(entries)) == (0, 2)
        stretch(1)
        # As a checkpoint, just after a log.
        assert stretch(1, pause_ms=400)["whyidle/steps/time_ms/mean"] == pytest.approx(51)

        stretch(1, log=lambda entry: spend(10))
        stretch(1)  # 10 ms are paid for after a second.
        assert len(entries) == 4
        assert stretch(1)["whyidle/steps/timed_count"] == 40
        stretch(1, log=lambda entry: 1 / 0)
    """)  # fmt: skip
