"""The agents that call tools: Codex, Claude Code, OpenCode, and Claude Code behind LiteLLM's proxy."""

import itertools
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import weather
from agents import Codex
from model import IMAGE, call
from PIL import Image

TASK = "Proceed-as-scripted"
DONE = "Grüße, all is done."
FORECAST = "Sleet in Oslo"


def each(*agents):
    return pytest.mark.parametrize("agent", agents or ["codex", "claude", "opencode", "litellm"], indirect=True)


def assert_done(run):
    assert (run.returncode, run.stdout.strip().splitlines()[-1:]) == (0, [DONE])


@each()
def test_text_and_a_second_question(start, agent):
    desk = start({"Say-hello": "Hello there.", TASK: DONE})
    assert agent.run(desk, "Say-hello").stdout.strip() == "Hello there."
    assert_done(agent.run(desk, TASK, *agent.resume))
    desk.assert_prefix_reused(turns=2)


@each()
def test_a_new_conversation_reuses_the_tools_and_the_system_prompt(start, agent):
    # Claude Code starts its system prompt with a line that depends on the first question.
    desk = start({TASK: DONE})
    for question in (TASK, f"Now, at once and with care: {TASK}"):
        assert_done(agent.run(desk, question))
    _, second = desk.conversation
    assert second.cached_tokens > 0.75 * second.prompt_tokens


@each()
def test_a_call_and_its_result(start, agent):
    desk = start({TASK: "I will look.\n\n" + agent.shell('cat "my notes.txt"'), "Buy milk.": DONE})
    (desk.project / "my notes.txt").write_text("Buy milk.\n")
    assert_done(agent.run(desk, TASK))
    desk.assert_prefix_reused(turns=2)


@each()
def test_a_quoted_call_is_not_run(start, agent):
    desk = start({TASK: f"It would look like this:\n```\n{agent.shell('touch ran')}\n```\n{DONE}", "touch ran": "Oh."})
    assert_done(agent.run(desk, TASK))
    assert not (desk.project / "ran").exists()


@each("codex", "opencode")
def test_an_mcp_tool(start, agent):
    desk = start({weather.DESCRIPTION: call(agent.mcp_tool, city="Oslo"), FORECAST: DONE})
    assert_done(agent.run(desk, TASK))
    desk.assert_prefix_reused(turns=2)


@pytest.mark.parametrize(
    ("agent", "model", "search"),
    [
        pytest.param("codex", "gpt-5.5", call("tool_search", query="forecast"), id="codex"),
        pytest.param("claude", "strata", call("ToolSearch", query="select:mcp__weather__forecast"), id="claude"),
        pytest.param("litellm", "strata", call("ToolSearch", query="select:mcp__weather__forecast"), id="litellm"),
    ],
    indirect=["agent"],
)
def test_an_mcp_tool_that_is_loaded_by_a_search(start, agent, model, search):
    desk = start({TASK: search, weather.DESCRIPTION: call(agent.mcp_tool, city="Oslo"), FORECAST: DONE})
    assert_done(agent.run(desk, TASK, "--model", model))
    if agent.router:
        # LiteLLM itself adds the tool to the list at the head of the request, and from then on that stays.
        del desk.exchanges[0]
    desk.assert_prefix_reused(turns=2 if agent.router else 3)


def test_codex_applies_a_patch_with_its_custom_tool(start):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+a "quoted" \\ line\n*** End Patch'
    desk = start({TASK: call("apply_patch", input=patch), "A new.txt": DONE})
    assert_done(Codex().run(desk, TASK, "--model", "gpt-5.5"))
    assert (desk.project / "new.txt").read_text() == 'a "quoted" \\ line\n'
    desk.assert_prefix_reused(turns=2)


def test_codex_runs_code_with_tools_that_come_in_its_input(start):
    desk = start({TASK: call("exec", input="text('is ' + 6 * 7007)"), "is 42042": DONE})
    assert_done(Codex().run(desk, TASK, "--model", "gpt-6.3-astra"))
    desk.assert_prefix_reused(turns=2)


@each()
def test_an_image_in_a_result_is_seen(start, agent):
    script = {TASK: agent.view("red.png"), "red.png": "I see nothing.", IMAGE: agent.shell("expr 6 \\* 7007")}
    desk = start(script | {"42042": DONE}, "--mmproj", "synth:qwen35-small-mmproj")
    Image.new("RGB", (64, 64), "red").save(desk.project / "red.png")
    assert_done(agent.run(desk, TASK))
    desk.assert_prefix_reused(turns=3)


@pytest.mark.parametrize(
    ("agent", "name"),
    [("codex", "red.png"), *itertools.product(["claude", "opencode", "litellm"], ["red.png", "red.pdf"])],
    indirect=["agent"],
)
def test_work_goes_on_after_a_file_that_the_model_cannot_see(start, agent, name):
    desk = start({TASK: agent.view(name), name: agent.shell("expr 6 \\* 7007"), "42042": DONE})
    Image.new("RGB", (64, 64), "red").save(desk.project / name)
    assert_done(agent.run(desk, TASK))
    # How a PNG and a PDF start in base64.
    assert {"red.png": "iVBORw0", "red.pdf": "JVBERi0"}[name] in str(desk.exchanges[-1].request)
    desk.assert_prefix_reused(turns=3)


def test_codex_waits_longer_than_its_time_out_for_a_busy_server(start):
    desk = start({TASK: DONE}, "--parallel", "1", context=262144)
    endless = json.dumps({"prompt": "a", "ignore_eos": True, "stream": True}).encode()
    busy = urllib.request.urlopen(urllib.request.Request(f"{desk.url}/completion", endless, {"x-api-key": desk.key}))

    def hold():
        with busy:
            while len(desk.exchanges) < 2:
                assert busy.readline()
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                assert busy.readline()

    with ThreadPoolExecutor() as pool:
        held = pool.submit(hold)
        assert_done(Codex().run(desk, TASK, "-c", "model_providers.strata.stream_idle_timeout_ms=12000"))
    held.result()
    assert [exchange.path for exchange in desk.exchanges] == ["/completion", "/v1/responses"]


def reading_for_ever(start, agent):
    """A desk whose model reads a file again and again, until the agent has it summarize the conversation."""
    summary = "<summary>The log was read often.</summary>"
    script = {TASK: agent.shell("cat log.txt"), agent.summary_request: summary, "log was read often": DONE}
    desk = start(script, context=49152)
    (desk.project / "log.txt").write_text("the value of the class is not the name of the module\n" * 300)
    return desk


@each()
def test_an_agent_that_knows_the_context_compacts_in_time(start, agent):
    desk = reading_for_ever(start, agent)
    assert_done(agent.run(desk, TASK))
    assert not desk.refusals


@each()
def test_overflow_is_recognised(start, agent):
    desk = reading_for_ever(start, agent)
    desk.context *= 4
    run = agent.run(desk, TASK)
    assert {refusal.status for refusal in desk.refusals} == {400}
    if isinstance(agent, Codex):
        assert "ran out of room in the model's context window" in run.stderr
    else:
        assert DONE in run.stdout
