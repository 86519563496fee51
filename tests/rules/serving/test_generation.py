"""Inference in the job's own process: real Hugging Face code, on a clock that the model moves."""

import json
import sys

import pytest
from support.jobs import VIRTUAL_TIME, kinds

LANGUAGE_MODEL = """
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
config = transformers.GPT2Config(
    vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=None
)
transformers.GPT2LMHeadModel(config).save_pretrained("saved")
lm = transformers.AutoModelForCausalLM.from_pretrained("saved")
PROMPT = "w1 w2 w3 w4 w5 w6"
"""
COSTS = """
# Each call takes 5 ms, and 5 more for each token of a prompt.
lm.transformer.wte.register_forward_pre_hook(
    lambda _, args: spend(5 if args[0].shape[1] == 1 else 5 * args[0].shape[1])
)
"""


def test_requests_are_the_steps_and_are_split_exactly(project):
    summary = project.train(
        VIRTUAL_TIME,
        LANGUAGE_MODEL,
        COSTS,
        """
        for turn in range(9):
            spend(1000)
            batch = tokenizer([PROMPT] * 2, return_tensors="pt")
            options = [{}, {"num_beams": 2}, {"do_sample": True, "return_dict_in_generate": True}]
            lm.generate(**batch, max_new_tokens=11, **options[turn % 3])
        try:
            lm.generate(**batch, max_new_tokens=-1)
        except ValueError:
            pass
        """,
    )
    serving = summary["serving"]
    assert (summary["steps"]["count"], summary["steps"]["found_by"]) == (9, "requests")
    assert (serving["requests"], serving["warmup_requests"]) == (9, 1)
    assert serving["generated_tokens"] == 9 * 2 * 11
    assert [serving[n] for n in ("prompt_length", "output_length", "batch_size")] == [6, 11, 2]
    assert (serving["ttft_ms"]["p99"], serving["e2e_ms"]["median"]) == (30, 80)
    assert serving["decode_tokens_per_s"] == pytest.approx(400)
    assert serving["setup_s"] == {"warmup": pytest.approx(0.08)}
    assert (kinds(summary), summary["verdict"]["cause"]) == (["COMPUTE_BOUND"], "decode")
    assert summary["verdict"]["where"] == project.line_of("max_new_tokens=11")


def test_tokens_that_an_assistant_has_drafted_all_count(project):
    summary = project.train(
        VIRTUAL_TIME,
        LANGUAGE_MODEL,
        COSTS,
        """
        assistant = transformers.AutoModelForCausalLM.from_pretrained("saved")
        assistant.generation_config.assistant_confidence_threshold = 0
        for _ in range(3):
            batch = tokenizer(PROMPT, return_tensors="pt")
            lm.generate(**batch, max_new_tokens=11, assistant_model=assistant)
        """,
    )
    assert summary["serving"]["generated_tokens"] == 3 * 11


def test_a_pipeline_with_a_slow_tokenizer(project):
    summary = project.train(
        VIRTUAL_TIME,
        LANGUAGE_MODEL,
        COSTS,
        """
        encode = tokenizer._encode_plus
        tokenizer._encode_plus = lambda *args, **kwargs: spend(60) or encode(*args, **kwargs)
        pipe = transformers.pipeline("text-generation", lm, tokenizer=tokenizer)
        for _ in range(6):
            pipe(PROMPT, max_new_tokens=3)
        """,
    )
    assert kinds(summary) == ["INPUT_BOUND", "UNBATCHED", "COMPUTE_BOUND"]
    verdict, _, phase = summary["findings"]
    assert (verdict["cause"], verdict["where"]) == ("tokenizer", project.line_of("pipe(PROMPT"))
    assert verdict["speedup"] == pytest.approx(2.5) and phase["cause"] == "prefill"
    assert summary["serving"]["ttft_ms"]["median"] == 90


def test_a_server_that_idles_between_requests_has_no_fault_and_the_same_answers(project):
    summary = project.train(
        LANGUAGE_MODEL,
        """
        import queue, threading
        requests, answers = queue.Queue(), []

        def client():
            for prompt in [PROMPT] * 8 + [None]:
                time.sleep(0.3)
                requests.put(prompt)
                requests.join()  # So that it idles as long, however slowly it answers.

        threading.Thread(target=client).start()
        while prompt := requests.get():
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            answers.append(lm.generate(ids, max_new_tokens=8, do_sample=True).tolist())
            requests.task_done()
        requests.task_done()
        print(json.dumps(answers))
        """,
    )
    assert kinds(summary) == ["UNBATCHED", "COMPUTE_BOUND"]
    assert summary["serving"]["idle_share"] > 0.2 and "load" in summary["serving"]["setup_s"]
    assert len(json.loads(project.result.stdout)) == 8
    assert project.call(sys.executable, "train.py").stdout == project.result.stdout


@pytest.mark.parametrize("server", ["HTTPServer", "ThreadingHTTPServer"])
def test_a_server_of_any_model_is_waiting_and_not_residual_heavy(real, server):
    job = real(
        f"""
        import http.client, http.server, threading

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with torch.no_grad():
                    slow(torch.ones(1, 8))
                self.send_error(404)

        def client():
            for _ in range(12):
                time.sleep(0.15)
                link = http.client.HTTPConnection(*server.server_address)
                link.request("GET", "/")
                link.getresponse().read()
            server.shutdown()

        slow = nn.Linear(8, 8)
        slow.register_forward_hook(lambda *_: time.sleep(0.02))
        server = http.server.{server}(("127.0.0.1", 0), Handler)
        threading.Thread(target=client).start()
        server.serve_forever(0.05)
        """
    )
    assert job.said == ["WAITING_FOR_REQUESTS"]


def test_batch_inference_is_diagnosed_as_training_is(virtual):
    job = virtual(
        """
        class Images(Dataset):
            def __len__(self):
                return 160

            def __getitem__(self, index):
                spend(10)  # blame
                return torch.ones(8)

        model.register_forward_hook(lambda *_: spend(5))
        with torch.inference_mode():
            for x in DataLoader(Images(), 4):
                model(x)
        """
    )
    assert (job.verdict["kind"], job.verdict["where"]) == ("INPUT_BOUND", job.line())


def test_a_slow_read_that_feeds_the_model_is_input_and_no_idle_server(real):
    job = real(
        """
        def read():
            time.sleep(0.05)  # blame
            return torch.ones(4, 8)

        with torch.inference_mode():
            for _ in range(30):
                x = read()
                model(x)
        """
    )
    assert (job.said[0], job.verdict["where"]) == ("INPUT_BOUND storage", job.line())
