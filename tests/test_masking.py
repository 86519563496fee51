"""What people share holds no secret."""

import json
import shlex
import string
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import PRELUDE

from whyidle.launch.command import job_name
from whyidle.masking import are_one_command, masked_command, masked_source, shareable

SETTINGS = shlex.split(
    "-u -m torch.distributed.run --nproc-per-node=8 --max-tokens 512 --tokenizer=gpt2 --lr 3e-4 "
    "--model resnet50 --optimizer AdamW --gpus 0,1 --pad-token-id 0 --seed -1 "
    "trainer.precision=bf16 --pin-memory true --num-key-value-heads 8 "
    "+data.root=/usr/lib --opts SOLVER.BASE_LR 0.01 --no-auth --size 224x224 /usr/lib"
)


@pytest.mark.parametrize(
    "words",
    [
        ["--token", "hunter2"],
        ["--wandb-api-key=hunter2"],
        ["--password-for-db", "hunter2"],
        ["db.password=hunter2"],
        ["--opts", "X.API_KEY", "hunter2"],
        ["-phunter2"],
        ["--opts", "DB.PASSWORD_PROD", "hunter2"],
        ["--password2", "hunter2"],
        ["--api-keys", "hunter2"],
        ["API_KEY_PROD=hunter2"],
        ["-c", "HF_TOKEN=hunter2 python train.py --secret 'a hunter2'"],
        ["--config", '{"api_key": "hunter2"}'],
        ["-H", "Authorization: Bearer hunter2"],
        ["https://ada:hunter2@example.com/data"],
        ["--notify", "https://hooks.example.com/services/T01/B02/hunter2"],
        ["--data", "/no/such/hunter2"],
        ["hf_hunter2hunter2hunter2"],
        ["glpat-hunter2-abcd-efgh"],
        ["123456789:hunter2"],
        ["hunter2AbC9x=="],
        ["--hunter2Xy7Qz9=1"],
    ],
)
def test_secrets_are_masked_and_settings_are_not(words):
    text = masked_command(["/opt/bin/python", *SETTINGS, *words])
    assert text.startswith(f"python {shlex.join(SETTINGS)} ")
    assert "hunter2" not in text


def test_a_job_is_not_named_after_a_secret():
    assert job_name(["launch", "--hook", "https://example.com/a.sh?sig=hunter2&f=a.py"]) == "launch"
    assert job_name(["launch", "-m", "HUNTER123abcXYZ"]) == "launch"


def test_a_command_with_nothing_to_hide_is_stored_as_it_is():
    assert masked_command(["python", *SETTINGS]) == f"python {shlex.join(SETTINGS)}"


@pytest.mark.parametrize(
    "alphabet", [string.hexdigits[:16], string.ascii_letters + string.digits + "-_", string.digits]
)
@given(random=st.randoms(use_true_random=True), length=st.integers(20, 80))
def test_a_generated_key_is_masked_under_any_name(alphabet, random, length):
    key = "".join(random.choices(alphabet, k=length))
    with mock.patch("whyidle.masking.CHECKSUM_ROUNDS", 1):  # It is slow on purpose.
        assert key not in masked_command(["python", key, f"--x={key}", f"x.y={key}"])


def test_a_folder_that_the_first_run_made_does_not_change_the_command(tmp_path):
    command = ["python", "--out", str(tmp_path / "out")]
    first = masked_command(command)
    (tmp_path / "out").mkdir()
    assert first != masked_command(command) and are_one_command(first, masked_command(command))


def test_what_an_earlier_release_stored_is_masked_when_it_is_shared():
    stored = "python src/train.py --hook https://example.com/hunter2 --token '***'"
    shared = shareable({"command": stored})["command"]
    assert shared.startswith("python src/train.py --hook *** --token *** # ")


def test_source_keeps_its_code_and_its_lines():
    source = [
        'def f(é="hunter2", n=1_000_000):  # hunter2',
        '    """The key is',
        "    hunter2",
        '    """ + b"hunter2"',
        "    return f'{é!r:>{n}} hunter2 {f\"{n} hunter2\"}', 4111111111111111, 0.123456789012",
    ]
    assert masked_source("\n".join(source)) == [
        'def f(é="***", n=1_000_000):  # ***',
        '    "***"',
        "",
        ' + "***"',
        '    return "***", ***, 0.123456789012',
    ]


def test_no_output_holds_a_secret_and_compare_sees_that_commands_differ(project):
    project.write(PRELUDE, """
        model = torch.nn.Linear(8, 8)
        for _ in range(20):
            model(torch.ones(4, 8)).sum().backward()
            key = "sk-hunter2"  # or hunter2b
            time.sleep(0.02)
    """)  # fmt: skip
    for side in "ab":
        hook = f"https://hooks.example.com/hunter2{side}"
        project.whyidle("run", "--out", side, "train.py", "--notify", hook)
    assert "time.sleep(0.02)" in (project.path / "a/report.html").read_text()
    markdown = project.whyidle("compare", "a", "b", "--markdown", "--html", "c.html").stdout
    outputs = [file for file in project.path.rglob("*.*") if file.name != "train.py"]
    assert "hunter2" not in markdown and not any(b"hunter2" in f.read_bytes() for f in outputs)
    changes = json.loads(project.whyidle("compare", "a", "b", "--json").stdout)["changes"]
    assert "command" in [change["name"] for change in changes]
