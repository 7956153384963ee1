import contextlib
import json
import os
import secrets
import subprocess
import time

import pytest

pytest.register_assert_rewrite("desk")

import model  # noqa: E402
import relay  # noqa: E402
from agents import ClaudeCode, Codex, OpenCode  # noqa: E402
from desk import CLIENTS, RUN_SECONDS, Desk, environment  # noqa: E402

ROUTER_CONFIG = f"""
model_list:
  - model_name: strata
    litellm_params:
      model: hosted_vllm/strata
      api_base: {relay.URL}/v1
      api_key: test-key
"""


def pytest_configure():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if [link["ifname"] for link in links] != ["lo"]:
        raise pytest.UsageError("the clients must have no network but loopback; run .ci/agents")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """For the server, and for LiteLLM as a library."""
    os.environ.update(environment(tmp_path_factory.mktemp("home")))


@pytest.fixture
def start(serve, tmp_path):
    """Serves a model that follows a script, and gives a desk for its client."""
    with contextlib.ExitStack() as stack:

        def start(script, *options, context=65536):
            file = model.write(tmp_path / "scripted.gguf", script)
            options = ["--device", "cpu", "--threads", "1", "--max-context", str(context), *options]
            server = stack.enter_context(serve(file, *options))
            exchanges = stack.enter_context(relay.relay(server.port))
            stack.callback(lambda: print(*exchanges, sep="\n"))
            stack.callback(relay.save, exchanges, tmp_path / "exchanges.json")
            for folder in ("home", "project"):
                (tmp_path / folder).mkdir()
            return Desk(tmp_path / "home", tmp_path / "project", relay.URL, server.key, context, exchanges)

        yield start


@pytest.fixture(scope="session")
def router(tmp_path_factory):
    """The URL and key of LiteLLM's proxy, which turns Anthropic's protocol into chat completions."""
    home = tmp_path_factory.mktemp("router")
    config, log = home / "litellm.yaml", home / "log"
    config.write_text(ROUTER_CONFIG)
    command = [CLIENTS / "python/bin/litellm", "--config", config, "--host", "127.0.0.1", "--telemetry", "False"]
    key = f"sk-{secrets.token_hex(32)}"
    variables = environment(home) | {"LITELLM_MASTER_KEY": key}
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=home, env=variables, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + RUN_SECONDS
            while "Uvicorn running" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield "http://127.0.0.1:4000", key
        finally:
            process.kill()


@pytest.fixture
def agent(request):
    """The agent that a test's parameter names."""
    if request.param == "litellm":
        return ClaudeCode(request.getfixturevalue("router"))
    return {"codex": Codex, "claude": ClaudeCode, "opencode": OpenCode}[request.param]()
