"""Records what llama-server makes of a prompt with two images: record.py STRATA LLAMA_SERVER. It needs Pillow."""

import base64
import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from PIL import Image

# Each small encoder, with the model that it serves.
ENCODERS = {name: name for name in ["qwen35moe", "qwen35", "qwen4exp", "gemma4", "gemma4-e", "minicpmv"]}
ENCODERS |= {"gemma4-unified": "gemma4", "minicpmv-4x": "minicpmv"}
FLAGS = "-np 1 -fa on --ctx-checkpoints 0 --cache-ram 0 -ngl 0 -c 512 -t 1 --image-max-tokens 96"
# The first is scaled down and the second up.
SIZES = [(500, 350), (37, 75)]
TEXTS = ["look at this ", " and at this ", " and tell me how they differ"]
MARKER = "<picture>"
ROWS = 24
MARGIN = 0.05


def draw(width, height, seed):
    """The same pixels as `draw` in images.rs."""
    places = ((x, y, c) for y in range(height) for x in range(width) for c in range(3))
    pixels = bytes((x * (c + 1) + (x // 23 + seed) * (y // 17 + c) * 37 + x * y % 31) % 256 for x, y, c in places)
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def ask(port, path, body=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    return json.load(urllib.request.urlopen(request))


def continuation(server, port):
    """That of the first seed with few near ties. Strata has no say in the choice."""
    while server.poll() is None:
        try:
            ask(port, "/health")
            break
        except OSError:
            time.sleep(0.2)
    for seed in range(100):
        prompt = {"prompt_string": MARKER.join(TEXTS), "multimodal_data": [draw(*size, seed) for size in SIZES]}
        body = {"prompt": prompt, "n_predict": ROWS, "n_probs": 10, "temperature": 0, "cache_prompt": False}
        reply = ask(port, "/completion", body)
        tops = [token["top_logprobs"] for token in reply["completion_probabilities"]]
        rows = [[[entry["id"], round(entry["logprob"], 4)] for entry in top] for top in tops]
        # The server leaves out the row of a token that ends inside a character.
        if len(rows) == ROWS and sum(row[0][1] - row[1][1] <= MARGIN for row in rows) < ROWS / 10:
            return {"seed": seed, "prompt_tokens": reply["timings"]["prompt_n"], "rows": rows}
    sys.exit("every seed had too many near ties")


def record(strata, llama, family, folder):
    files = [Path(folder, f"{ENCODERS[family]}-small"), Path(folder, f"{family}-small-mmproj")]
    for file in files:
        subprocess.run([strata, "import", f"synth:{file.name}", "-o", file], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama, *FLAGS.split(), "-m", files[0], "--mmproj", files[1], "--port", str(port)]
    server = subprocess.Popen(command, env=os.environ | {"LLAMA_MEDIA_MARKER": MARKER})
    try:
        found = continuation(server, port)
        build = ask(port, "/props")["build_info"]
    finally:
        server.terminate()
        server.wait()
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    about = {"llama_server": build, "flags": FLAGS, "sha256": hashes, "texts": TEXTS, "sizes": SIZES, "margin": MARGIN}
    Path(__file__).with_name(f"{family}.json").write_text(json.dumps(about | found) + "\n")


for family in ENCODERS:
    with tempfile.TemporaryDirectory() as folder:
        record(*sys.argv[1:], family, folder)
