"""Sends one chat to both servers, and compares what they make of it."""

import base64
import io
import json
import random
import socket
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

from llama import Failure, Llama
from PIL import Image

# Of the median distance between log-probabilities. An image without its rotary positions is 0.05 or more away.
BOUND = 0.02
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}}


def request(with_image: bool) -> dict[str, Any]:
    content: list[dict[str, Any]] = [{"type": "text", "text": "Is it 21.5 °C in Zürich?"}]
    if with_image:
        file = io.BytesIO()
        Image.frombytes("RGB", (20, 14), random.Random(0).randbytes(20 * 14 * 3)).resize((200, 140)).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.append({"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    return {
        "messages": messages,
        "tools": [TOOL],
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 20,
    }


def ask(command: list[str | Path], body: dict[str, Any], log: Path) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        log.open("a") as output,
        subprocess.Popen([*command, "--port", str(port)], stdout=output, stderr=output) as server,
    ):
        try:
            while server.poll() is None:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=10)
                    break
                except OSError:
                    time.sleep(0.1)
            url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
            return json.load(
                urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=300)
            )
        except OSError as error:
            raise Failure(f"{Path(command[0]).name} gave no answer: {error}") from error
        finally:
            server.terminate()


def compare(llama: Llama, strata: Path, model: Path, encoder: Path | None) -> float:
    """Returns the median distance over the likeliest first tokens."""
    flags: list[str | Path] = ["-m", model, "-c", "2048", "-t", "1", "-np", "1"]
    flags += ["--mmproj", encoder, "--image-max-tokens", "96"] if encoder else []
    # A random model's token may break its template's grammar, for which llama-server would give a 500.
    peer: list[str | Path] = [llama.programs / "llama-server", "--no-warmup", "--skip-chat-parsing"]
    commands: list[list[str | Path]] = [[strata, "serve"], peer]
    replies = [ask(command + flags, request(encoder is not None), llama.log) for command in commands]
    lengths = [reply["usage"]["prompt_tokens"] for reply in replies]
    if lengths[0] != lengths[1]:
        raise Failure(f"the chat takes {lengths[0]} tokens, and {lengths[1]} in llama.cpp")
    tops = [reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for reply in replies]
    ours, theirs = ({bytes(entry["bytes"]): entry["logprob"] for entry in top} for top in tops)
    distance = statistics.median(abs(ours[token] - theirs.get(token, -1e9)) for token in ours)
    if distance > BOUND:
        raise Failure(f"the chat's first token is {distance:.4f} from llama.cpp's")
    return float(distance)
