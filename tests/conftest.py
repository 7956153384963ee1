"""Starts `strata serve` on a free loopback port."""

import contextlib
import os
import re
import subprocess
import time
from dataclasses import dataclass

import pytest

START_SECONDS = 600


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    key = "test-key"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """A context manager that runs a server with a model and options."""

    @contextlib.contextmanager
    def run(model, *options):
        log = tmp_path_factory.mktemp("server") / "log"
        command = [os.environ["STRATA"], "serve", "-m", model, "--port", "0", "--api-key", Server.key, *options]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not (address := re.search(r"at http://127\.0\.0\.1:(\d+)\s", log.read_text())):
                    assert process.poll() is None, log.read_text()
                    assert time.monotonic() < deadline, log.read_text()
                    time.sleep(0.05)
                yield Server(process, int(address[1]))
                process.terminate()
                assert process.wait(120) == 0, log.read_text()[-2000:]
                assert "panicked" not in log.read_text()
            finally:
                process.kill()

    return run
