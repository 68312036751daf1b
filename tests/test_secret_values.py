"""Which values count as secrets, and that a mask hides them however they are printed or cut."""

import json
import pickle
import shlex
import urllib.parse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.errors import BadInput
from packtune.secret_values import MARK, Mask, resolved

SECRET = "made-up-secret"
FORMED = "hf_" + "madeup" * 5


@pytest.mark.parametrize(
    "data",
    [
        {"env_config": {"api_token": SECRET}},
        {"params": {"env_config.apiKey": {"grid": [SECRET], "when": {"mode": ["online"]}}}},
        {"sim": {"credentials": {"user": "visible-name", "key": SECRET}}},
        {"headers": {"Authorization": SECRET}},
        ["python", "train.py", f"--api-key={SECRET}"],
        ["python", "train.py", "--password", SECRET, "--name", "visible"],
        ["env", f"WANDB_API_KEY={SECRET}", "python"],
        [f"+logger.access_key={SECRET}"],
        ["sh", "-c", f"login --token '{SECRET}' && train --name visible"],
        [f"--tracker=postgres://me:{SECRET}@db/runs"],
        {"url": f"wss://sim/run?id=visible&token={SECRET}&x=1"},
        [json.dumps({"name": "visible", "secret": SECRET})],
    ],
)
def test_a_typed_secret_is_found_and_nothing_else(data):
    assert Mask.of(data).typed == (SECRET,)
    masked = Mask.of(data).data(data)
    assert SECRET not in str(masked)
    assert not Mask.of(masked)


@pytest.mark.parametrize("secret", ["$uperSecret9", "horse battery&staple", "hunt"])
def test_a_password_is_taken_whole(secret):
    for command in ([f"--password={secret}"], ["sh", "-c", f"login --password '{secret}' -v"]):
        assert Mask.of(command).typed == (secret,)


def test_a_secret_is_known_by_its_form_or_as_a_long_number():
    assert Mask.of({"who": FORMED}).typed == (FORMED,)
    data = {"license_key": 123456789, "steps": 1000}
    assert MARK.fullmatch(Mask.of(data).data(data)["license_key"])


@pytest.mark.parametrize(
    "data",
    [
        {"max_tokens": 100_000_000, "tokenizer": "gpt2", "pad_token": "<pad>", "key": "yellow"},
        {"use_auth": True, "token": "none", "token_file": "token.txt", "monkey": "business"},
        ["--token={token}", "--token", "{token}", "--auth", "--verbose", "--password=$WORD"],
        ["--no-auth", "learning_rate=0.001", "--auth=me:{word}", "--use-token", "something"],
        {"goal_token": {"grid": ["word", "char"]}, "secret": "crane", "credentials": "creds.json"},
        {"auth": {"host": "localhost"}},
        {"url": "ssh://git@host:22/repository", "name": "the token economy"},
    ],
)
def test_ordinary_values_are_no_secrets(data):
    assert not Mask.of(data)


def test_a_variable_is_read_where_it_is_used(monkeypatch):
    data = {"a": [{"from_env": "MADE_UP"}], "b": 1}
    mask = Mask.of(data)
    with pytest.raises(BadInput, match="MADE_UP is not set"):
        resolved(data)
    monkeypatch.setenv("MADE_UP", SECRET)
    assert resolved(data) == {"a": [SECRET], "b": 1}
    assert mask.text(f"got {SECRET}") == "got ***"
    assert mask.data(data) == data
    assert SECRET.encode() not in pickle.dumps(mask)


def test_a_short_secret_is_hidden_only_as_a_word():
    hidden = Mask(("cart",)).text("cart cartpole")
    assert MARK.fullmatch(hidden.removesuffix(" cartpole"))


@pytest.mark.parametrize("form", [str, repr, json.dumps, shlex.quote, urllib.parse.quote_plus])
def test_a_secret_is_hidden_as_programs_print_it(form):
    secret = "it's\\\"made/up\N{EURO SIGN}"
    assert "made" not in Mask((secret,)).text(f"x {form(secret)} y")


@given(st.lists(st.sampled_from([SECRET, "made-up", "m", "\n", "\xe9"])), st.integers(1, 20))
def test_a_stream_is_masked_wherever_it_is_cut(pieces, size):
    mask, content = Mask((SECRET,)), "".join(pieces).encode()
    stream = mask.stream()
    chunks = [content[at : at + size] for at in range(0, len(content), size)]
    assert b"".join(map(stream.feed, [*chunks, b""])) == mask.text(content.decode()).encode()
