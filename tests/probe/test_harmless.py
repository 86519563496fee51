"""The job cannot tell: each program must print the same, bare and wrapped."""

import sys

import pytest
from support.jobs import PRELUDE

DIGEST = """
    import hashlib, random
    def digest(*tensors):
        data = repr([tensor.detach().cpu().tolist() for tensor in tensors])
        return hashlib.sha256(data.encode()).hexdigest()
    def sgd(module=model):  # With all of torch's decorators.
        return torch.optim.SGD(module.parameters(), lr=0.01)
"""

DEVICES = {
    "cpu": "device = torch.device('cpu')",
    "sim": "from support.simulator import DEVICE as device",
    "cuda": "device = torch.device('cuda')",
}
ON_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", "sim", ON_CUDA])


def assert_same(project, *parts):
    def compile_cache(name):
        return {"TORCHINDUCTOR_CACHE_DIR": str(project.path / name)}

    project.write(PRELUDE, DIGEST, *parts)
    bare = project.call(sys.executable, "train.py", env=compile_cache("bare"))
    assert bare.returncode == 0, bare.stderr
    assert bare.stdout
    summary = project.record("train.py", env=compile_cache("wrapped"))
    assert project.result.stdout == bare.stdout
    assert project.result.stderr.count("Warning") == bare.stderr.count("Warning")
    return summary


@on_each_device
def test_weights_random_state_batches_and_iterators(project, device):
    source = """
        import numpy as np
        random.seed(0), np.random.seed(0)
        class Noisy(Dataset):
            def __len__(self): return 24
            def __getitem__(self, index): return torch.randn(8) + random.random() + index
        model.to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        for workers in (0, 2):
            iterator = iter(DataLoader(Noisy(), 4, shuffle=True, num_workers=workers))
            print(type(iterator), len(iterator), torch.rand(1))
            for x in iterator:
                print(type(x), digest(x))
                optimizer.zero_grad()
                model(x.to(device)).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
        print(digest(*model.parameters()), digest(torch.get_rng_state()))
        print(random.random(), np.random.rand(), sorted(vars(model)), sorted(vars(optimizer)))
    """
    summary = assert_same(project, DEVICES[device], source)
    assert summary["steps"]["count"] == 12
    assert summary["steps"]["clock"] == ("host" if device == "cpu" else "device")


# Only in a cold start is the probe there before Dynamo is imported.
@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.cold), ON_CUDA])
def test_compile_graphs_breaks_and_recompiles(project, device):
    source = """
        from torch._dynamo.utils import counters
        model.to(device)
        model(torch.ones(4, 8).to(device))

        def backend(graph, inputs):
            print([getattr(node.target, "__name__", node.op) for node in graph.graph.nodes])
            return graph.forward

        class Moves(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model
            def forward(self, x):
                return self.inner(torch.Tensor.to(x.to(device), torch.float32))

        class Breaks(Moves):
            def forward(self, x):
                x = self.inner(x.to(device))
                if x.abs().sum() > 0 and x.sum().item() and float(x.detach().max()):
                    torch._dynamo.graph_break()
                return self.inner(x)

        def whole_step(x):
            optimizer.zero_grad()
            loss = model(x.to(device)).sum()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

        def whole_loop(_):
            for x in loader:
                model(x.to(device)).sum().backward()

        def in_place():
            module = Moves()
            module.compile(backend=backend, fullgraph=True)
            return module

        def only_the_update():
            update = torch.compile(optimizer.step, backend=backend)
            return lambda x: (model(x.to(device)).sum().backward(), update())

        optimizer, loader = torch.optim.SGD(model.parameters(), momentum=0.9), batches(2)
        for make in (
            lambda: torch.compile(Moves(), backend=backend, fullgraph=True),
            lambda: torch.compile(Breaks(), backend=backend),
            lambda: torch.compile(lambda x: model(x.to(device)), backend=backend, fullgraph=True),
            lambda: torch.compile(whole_step, backend=backend),
            lambda: torch.compile(whole_loop, backend=backend),
            in_place,
            only_the_update,
        ):
            torch._dynamo.reset()
            counters.clear()
            compiled = make()
            for rows in (4, 4, 5, 5):
                compiled(torch.ones(rows, 8))
            print(dict(counters["stats"]), dict(counters["frames"]))
            print(sum(counters["graph_break"].values()))
        print(digest(*model.parameters()))
    """
    assert_same(project, DEVICES[device], source)


@on_each_device
def test_copying_saving_and_tracing_the_model(project, device):
    source = """
        import copy, inspect, io, pickle
        model(torch.ones(4, 8))
        nn.Linear(8, 8).to(device)(torch.ones(4, 8).to(device))
        optimizer, x = sgd(), torch.ones(4, 8)
        model.eval()

        class WithoutStorages(pickle.Pickler):
            # A storage's pickle holds its address, whose digits vary in number.
            def persistent_id(self, value):
                if torch.is_storage(value):
                    return value.nbytes()
        for each in (model, optimizer):
            WithoutStorages(file := io.BytesIO()).dump(each)
            assert b"protocol_version" not in file.getvalue()
            print(file.tell())
        print(pickle.loads(pickle.dumps(nn.utils.clip_grad_norm_)) is nn.utils.clip_grad_norm_)
        print(inspect.signature(optimizer.step), x.to.__name__)
        scripted = []
        if hasattr(torch.jit, "script"):  # It is gone from torch 2.16.
            scripted = [torch.jit.script(model), torch.jit.freeze(torch.jit.trace(model, x))]
        for twin in (
            copy.deepcopy(model),
            pickle.loads(pickle.dumps(torch.compile(model, backend="eager"))),
            *scripted,
            torch.fx.symbolic_trace(model),
            torch.export.export(model, (x,)).module(),
        ):
            print(digest(twin(x)))
        class Casts(nn.Module):
            def forward(self, x):
                return torch.Tensor.to(x, torch.float16)
        print(digest(torch.export.export(Casts(), (x,), strict=True).module()(x)))
        print(digest(torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)))
        torch.__future__.set_swap_module_params_on_conversion(False)
        print(digest(nn.LazyLinear(3).to("cpu")(x)))

        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                print(function.__name__, function is torch.Tensor.to)
                return super().__torch_function__(function, types, args, kwargs)
        model(x.as_subclass(Watched).to("cpu")).sum().backward()
    """
    assert_same(project, DEVICES[device], source)


def test_bad_samples_and_the_job_s_own_profiler_hooks_and_memory_counters(project):
    source = """
        from support import simulator
        from torch.nn.modules.module import register_module_forward_hook
        from torch.optim.optimizer import register_optimizer_step_post_hook
        simulator.count_memory()
        class Flawed(Dataset):
            def __len__(self): return 24
            def __getitem__(self, index):
                if index % 9 == 4: raise ValueError(f"bad sample {index}")
                return torch.full((8,), float(index))
        seen, optimizer = [], sgd(model.to("sim"))
        register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__))
        register_optimizer_step_post_hook(lambda *_: seen.append("step"))
        model[0].register_forward_pre_hook(lambda *_: seen.append("before"))
        torch.ones(1 << 18).to("sim")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for workers in (0, 2):
                iterator = iter(DataLoader(Flawed(), 4, num_workers=workers))
                for _ in range(len(iterator)):
                    try:
                        x = next(iterator)
                    except ValueError as error:
                        print(str(error).split()[-3:])
                        continue
                    model(x.to("sim")).sum().backward()
                    optimizer.step()
        print(seen, digest(*model.parameters()), simulator.memory["allocated_bytes.all.peak"])
        print(sorted((event.key, event.count) for event in profiler.key_averages()))
    """
    assert assert_same(project, source)["steps"]["count"] == 6


def test_the_sampler_leaves_the_interpreter_s_settings_as_the_job_made_them(project):
    source = """
        import gc, signal, threading
        seen = set()
        def look():
            for _ in range(300):
                model(torch.ones(4, 8))
                time.sleep(0.001)
                seen.add((sys.getswitchinterval(), gc.isenabled()))
            print(seen, threading.active_count(), signal.getitimer(signal.ITIMER_PROF))
            seen.clear()
        look()
        sys.setswitchinterval(0.02), gc.disable()
        look()
    """
    assert_same(project, source)


def test_the_job_s_finalizers_run_on_its_own_thread(real):
    real("""
        import gc, threading
        gc.set_threshold(700)  # Python 3.13 raised it.
        ran_on = []
        class Cycle:
            def __init__(self):
                self.me = self
            def __del__(self):
                ran_on.append(threading.get_ident())
        for _ in range(3000):
            model(torch.ones(4, 8))
            Cycle()
            time.sleep(0.0005)
        assert len(ran_on) > 2000
        assert set(ran_on) == {threading.get_ident()}
    """)


def test_the_stack_is_never_read_in_an_automatic_collection(real):
    real("""
        import gc, itertools
        from whyidle.probe.stacks import gc_pauses
        gc_pauses.LONG_NS = 0
        gc.freeze()
        gc.set_threshold(700)
        pauses = gc_pauses.Pauses(places=itertools.repeat("here"))
        kept = [[] for _ in range(20_000)]
        assert {place for _, place in pauses.take()} == {None}
        gc.collect()
        gc.collect()
        assert pauses.take()[-1][1] == "here"
    """)


def test_no_collection_can_start_while_the_journal_is_written(real):
    real("""
        import gc
        from whyidle.probe.recorder import recorder
        own, seen = gc.get_threshold()[0] % 1_000_003, []
        recorder.periodic_work.append(lambda: seen.append(gc.get_threshold()[0]))
        while not seen:
            model(torch.ones(4, 8))
        assert seen[0] > own + 1_000_000
        while gc.get_threshold()[0] != own:
            time.sleep(0.001)
    """)


def test_threads_may_share_a_loader_s_iterator(real):
    real("""
        from concurrent.futures import ThreadPoolExecutor
        def gather(rows):
            time.sleep(0)
            return len(traceback.extract_stack())
        import traceback
        iterator = iter(batches(400, collate_fn=gather))
        with ThreadPoolExecutor(2) as pool:
            depths = list(pool.map(lambda _: next(iterator), range(400)))
        assert max(depths) - min(depths) <= 1
    """)


def test_a_dispatch_mode_sees_only_the_job_s_operators(real):
    real("""
        from support import simulator
        from torch.utils._python_dispatch import TorchDispatchMode
        del torch.Tensor.is_pinned  # The simulator's stand-in.
        seen, x = [], torch.ones(4, 8)
        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                seen.append(operator)
                return operator(*args, **kwargs)
        model.to("sim")(x.to("sim"))
        with Watch():
            x.to("sim")
        assert seen == [torch.ops.aten._to_copy.default], seen
    """)


def test_ctrl_c_during_a_collection_is_not_swallowed(real):
    real("""
        import gc, signal, sys
        model(torch.ones(4, 8))
        while not gc.callbacks:
            time.sleep(0.01)
        sys.addaudithook(lambda *_: None)  # As filelock does.
        gc.collect()  # Else the next could pass for an automatic one.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        try:
            gc.collect()
            time.sleep(5)
        except KeyboardInterrupt:
            pass
        else:
            raise AssertionError("it was swallowed")
    """)


def test_an_exception_from_the_job_s_signal_handler_is_not_swallowed(project):
    summary = project.train("""
        import signal
        from whyidle.probe.recorder import recorder
        def time_is_up(number, frame):
            raise TimeoutError
        def interrupted_clock():
            recorder.clock_ns = time.perf_counter_ns
            signal.raise_signal(signal.SIGUSR1)
            return time.perf_counter_ns()
        signal.signal(signal.SIGUSR1, time_is_up)
        optimizer = sgd()
        for i, x in enumerate(batches(13)):
            if i == 5:
                recorder.clock_ns = interrupted_clock
            try:
                model(x).sum().backward()
            except TimeoutError:
                print("caught")
                continue
            optimizer.step()
    """)
    assert project.result.stdout == "caught\n"
    assert summary["steps"]["count"] == 12


def test_a_job_that_closes_every_descriptor_keeps_its_own_files(project):
    summary = project.train("""
        from whyidle.probe.recorder import recorder
        loader = iter(batches(12))
        model(next(loader))
        recorder.flush()
        os.closerange(3, 256)
        files = [open(f"own{i}", "w") for i in range(20)]
        for x in loader:
            model(x)
    """)
    assert summary["steps"]["count"] == 12
    assert {file.read_bytes() for file in project.path.glob("own*")} == {b""}


def test_a_device_that_the_job_does_not_use_is_left_alone(project):
    summary = project.train("""
        from support import simulator
        for x in batches(12):
            model(x)
        print(simulator.stream.event_threads, "to" in vars(torch.Tensor))
    """)
    assert project.result.stdout == "set() False\n"
    assert summary["steps"]["clock"] == "host"


@pytest.mark.gpu
def test_no_cuda_context_is_created(project):
    project.train("""
        for x in batches(12):
            model(x)
        print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0))
    """)
    assert project.result.stdout == "False False\n"


@pytest.mark.gpu
def test_nothing_synchronizes_and_only_the_model_s_card_is_touched(project):
    source = """
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        optimizer, x = sgd(model.to(device)), torch.ones(4, 8, device=device)
        def learn():
            model(x).sum().backward()
            optimizer.step()
        for step in range(3):
            learn()
        with torch.cuda.device(device):
            torch.cuda._sleep(int(4e9))
        for step in range(9):
            learn()
        print("still queued:", not torch.cuda.current_stream(device).query())
        torch.cuda.synchronize(device)
        print([torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())])
    """
    assert assert_same(project, source)["steps"]["clock"] == "device"
    assert "still queued: True" in project.result.stdout


@pytest.mark.gpu
def test_inductor_s_cuda_graphs(project):
    source = """
        optimizer = sgd(model.cuda().eval())
        fast = torch.compile(model, mode="reduce-overhead")
        for x in batches(12):
            optimizer.zero_grad()
            fast(x.cuda()).sum().backward()
            optimizer.step()
        print(digest(*model.parameters()))
    """
    assert assert_same(project, source)["steps"]["count"] == 12


def test_odd_batches_run_no_code_and_stop_no_measurement(virtual):
    job = virtual("""
        import collections
        from whyidle.probe.metadata import token_counts
        calls = []
        class Lazy(collections.UserDict):
            def __init__(self): pass
            data = property(calls.append)
        class Chained(collections.UserDict):
            def __init__(self): self.data = collections.ChainMap({"ids": ids})
        class Ignores(nn.Linear):
            def forward(self, batch): return super().forward(torch.ones(2))
        ids, net = torch.tensor([[5, 6, 0], [5, 6, 7]]), Ignores(2, 2)
        odd = [
            Lazy(),
            Chained(),
            {"input_ids": ids, "attention_mask": (ids > 0).to(torch.uint16)},
            (ids, (ids > 0).to(torch.float8_e4m3fn)),
            (ids.to(torch.uint16), torch.tensor([2, 3])),
        ]
        for batch in DataLoader(range(len(odd)), batch_size=None, collate_fn=odd.__getitem__):
            net(batch).sum().backward()
        assert not calls and not token_counts.guard.failed
    """)
    assert not job.run.processes[0].failed_hooks
