"""Aider edits by writing text. It calls no tools, so it has no MCP and no results."""

import json

from model import IMAGE
from PIL import Image

TASK = "Proceed-as-scripted"
DONE = "All is done."


def aider(desk, *arguments):
    about = {"litellm_provider": "openai", "mode": "chat", "max_input_tokens": desk.context, "supports_vision": True}
    desk.write(".aider.model.metadata.json", json.dumps({"openai/strata": about}))
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-pretty", "--no-git"]
    options = ["--model", "openai/strata", "--edit-format", "diff", "--yes-always", "--no-detect-urls", *quiet]
    server = {"OPENAI_API_BASE": f"{desk.url}/v1", "OPENAI_API_KEY": desk.key}
    return desk.run("aider/bin/aider", *options, *arguments, **server).stdout


def edit(old):
    return f"notes.txt\n```\n<<<<<<< SEARCH\n{old}\n=======\nBuy bread.\n>>>>>>> REPLACE\n```\n"


def test_an_edit_that_fails_is_corrected(start):
    desk = start({TASK: edit("Sell the horse."), "SearchReplaceNoExactMatch": edit("Buy milk.")})
    notes = desk.project / "notes.txt"
    notes.write_text("Buy milk.\n")
    aider(desk, "--message", TASK, notes.name)
    assert notes.read_text() == "Buy bread.\n"
    # It moves the files behind the history, so what stays is its system prompt, which is half of the request.
    first, second = desk.conversation
    assert second.cached_tokens > 0.45 * first.prompt_tokens


def test_an_image_is_seen(start):
    desk = start({TASK: "I see nothing.", IMAGE: DONE}, "--mmproj", "synth:qwen35-small-mmproj")
    Image.new("RGB", (64, 64), "red").save(desk.project / "red.png")
    assert DONE in aider(desk, "--message", TASK, "red.png")


def test_overflow_is_recognised(start):
    desk = start({TASK: DONE}, context=1024)
    desk.context *= 32
    assert "has hit a token limit" in aider(desk, "--message", TASK)
    assert [exchange.status for exchange in desk.exchanges] == [400]
