from hypothesis import given, settings
from hypothesis import strategies as st

from guarded_run.records.redaction import Redactor

KEY = "-----BEGIN PRIVATE KEY-----\nMIIE\n-----END PRIVATE KEY-----"
PIECES = ["hf_" + "a1" * 15, "--token ", "abcdefg", "api_key=", "\n", " ", "\u00e9", "https://u:pw@h", KEY]
PIECES += ["Bearer ", "eos_token: ", '"x y"', "wandb login ", "password: ", "-x", "'", ", ", "?sig="]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_long_text_is_redacted_as_short_text_is(text):
    padding = "ordinary output\n" * 2000
    assert Redactor().text(padding + text) == padding + Redactor().text(text)
