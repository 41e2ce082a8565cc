"""Which key the command would send to which endpoint. No request is made."""

import os

import pytest
import typer

from sandbox.cli import model

FAR, OTHER, LOCAL = "https://far.test/v1", "https://other.test/v1", "http://127.0.0.1:1/v1"
KEY = {"OPENAI_API_KEY": "usual"}
FAR_RUN = {"base_url": FAR, "api_key_env": "FAR_KEY"}


@pytest.fixture
def chosen(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setattr("openai.OpenAI", dict)
    monkeypatch.setattr("sandbox.agent.Agent", lambda executor, client, **settings: client)

    def choose(flags=(), shell=(), dotenv=(), stored=()):
        for name, value in dict(shell, FAR_KEY="far").items():
            monkeypatch.setenv(name, value)
        environment = dict(dotenv) | os.environ
        settings = model.settle(dict(flags, model="m", options={}), dict(stored), environment)
        client = model.make_agent(None, settings, environment)
        return client["base_url"], client["api_key"]

    return choose


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"shell": KEY}, (model.OPENAI, "usual")),
        ({"shell": KEY | {"OPENAI_BASE_URL": FAR}}, (FAR, "usual")),
        ({"dotenv": KEY | {"OPENAI_BASE_URL": FAR}}, (FAR, "usual")),
        ({"shell": KEY, "flags": {"base_url": LOCAL}}, (LOCAL, "usual")),
        ({"shell": KEY, "flags": FAR_RUN | {"api_key_env": "OPENAI_API_KEY"}}, (FAR, "usual")),
        ({"shell": KEY, "stored": FAR_RUN}, (FAR, "far")),
        ({"stored": FAR_RUN, "flags": {"base_url": FAR + "/beta"}}, (FAR + "/beta", "far")),
        ({"stored": FAR_RUN, "flags": {"base_url": LOCAL}}, (LOCAL, "unused")),
    ],
)
def test_a_key_goes_to_its_own_endpoint(chosen, given, expected):
    assert chosen(**given) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"shell": KEY, "flags": {"base_url": FAR}},
        {"shell": KEY, "dotenv": {"OPENAI_BASE_URL": FAR, "OPENAI_API_KEY": "the project's"}},
        {"shell": KEY | {"OPENAI_BASE_URL": FAR}, "stored": {"base_url": model.OPENAI}},
        {"shell": KEY, "stored": FAR_RUN, "flags": {"base_url": OTHER}},
        {"flags": {"api_key_env": "FAR_KEY"}},
        {"flags": {"api_key_env": "FAR_KEY"}, "stored": {"base_url": model.OPENAI}},
    ],
)
def test_a_key_goes_to_no_other(chosen, capsys, given):
    with pytest.raises(typer.Exit):
        chosen(**given)
    assert "--api-key-env" in capsys.readouterr().err
