"""Many requests, of every sort."""

import os
import re

import hypothesis
import pytest
import schemathesis

from tests.soak import soak

EXAMPLES = int(os.environ.get("VLM_FUZZ_EXAMPLES", 20))


@pytest.fixture(scope="module")
def document(server):
    config = schemathesis.Config.from_dict(
        {"checks": {"enabled": False, "not_a_server_error": {"enabled": True}}}
    )
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", config=config)


def without_urls(value):
    """So that no made-up address is ever looked up."""
    if isinstance(value, dict):
        return {name: without_urls(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(without_urls, value)]
    return re.sub(":/+", ":", value) if isinstance(value, str) else value


lazy = schemathesis.pytest.from_fixture("document")


@lazy.parametrize()
@hypothesis.settings(
    max_examples=EXAMPLES, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
def test_schemathesis_finds_no_server_error(case):
    case.body = without_urls(case.body)
    if isinstance(case.body, dict) and case.body.get("n") in range(3, 129):
        case.body["n"] = 2  # each reply may run to the context's end
    case.call_and_validate(checks=[schemathesis.checks.not_a_server_error], timeout=120)


def test_a_short_soak(tiny_qwen):
    assert soak(tiny_qwen, 300) == []
