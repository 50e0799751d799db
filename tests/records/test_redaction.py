import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.records.redaction import MASK, Redactor

SECRET = "Zq8vLm2Xw9Rt4Yb7Nc1Kd5Hf"


@pytest.mark.parametrize(
    "line",
    [
        f"using hf_{SECRET} now",
        f"WANDB_API_KEY={SECRET} python x.py",
        f"export MY_SERVICE_KEY='{SECRET}'",
        f"litgpt --access_token {SECRET} --out x",
        f"+hub.token={SECRET}",
        f'{{"api_key": "{SECRET}"}}',
        f"Namespace(hub_token='{SECRET}', seed=1)",
        f"  wandb_api_key ........ {SECRET}",
        f"cmd = ['train', '--password', '{SECRET}']",
        f"https://alice:{SECRET}@example.org/repo",
        f"Authorization: Bearer {SECRET}",
        f"GET https://example.org/x?X-Amz-Signature={SECRET}&a=1",
        f"wandb login {SECRET}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
        f"hf_{SECRET[:9]}\x1b[0m{SECRET[9:]}",
        f"repr: 'line\\nhf_{SECRET}'",
        f"naïve ✓ token: {SECRET}",
    ],
)
def test_a_secret_is_masked(line):
    redacted = Redactor().text(line)
    assert MASK in redacted
    assert SECRET[:9] not in redacted
    assert SECRET[9:] not in redacted


@pytest.mark.parametrize(
    "line",
    [
        "--tokenizer gpt2 --max_tokens 512 --eos_token </s> pad_token_id=50256",
        "data.prompt_key=prompt use_auth_token=True --token $HF_TOKEN",
        "KeyError: 'input_ids' at https://example.org:8080/a",
        "--use_token --steps 3",
    ],
)
def test_ordinary_text_is_kept(line):
    assert Redactor().text(line) == line


def test_secrets_of_the_command_and_environment_are_masked_wherever_they_appear():
    redactor = Redactor(
        ["train", "--password", "two words"], {"DB_SECRET": "opensesame", "PWD": "/home/alice"}
    )
    assert redactor.text("two words, opensesame, /home/alice") == f"{MASK}, {MASK}, /home/alice"


def test_nested_data_is_redacted_and_made_valid():
    data = {"command": ["x", "--token", "abc"], "rows": [{"text": "bad \udcff byte\x07", "line": 1}]}
    assert Redactor().data(data) == {
        "command": ["x", "--token", MASK],
        "rows": [{"text": "bad ? byte", "line": 1}],
    }


@given(st.text(), st.text())
def test_a_token_is_masked_in_any_surroundings(before, after):
    assert SECRET not in Redactor().text(f"{before} hf_{SECRET} {after}")
