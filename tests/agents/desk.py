"""Where a client works: a scratch home, a project, and a server."""

import itertools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from relay import Exchange

CLIENTS = Path(os.environ["CLIENTS"])
RUN_SECONDS = 600
# A checkpoint lies at a multiple of 64 before the end of the last message.
REREAD_TOKENS = 128


def environment(home, **variables):
    """All that a client gets. LiteLLM and Hugging Face's libraries would look things up on the web."""
    (home / "tmp").mkdir(exist_ok=True)
    own = {"HOME": home, "TMPDIR": home / "tmp", "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    quiet = {"DO_NOT_TRACK": 1, "HF_HUB_OFFLINE": 1, "LITELLM_LOCAL_MODEL_COST_MAP": True}
    return {name: str(value) for name, value in (own | quiet | variables).items()}


@dataclass
class Desk:
    home: Path
    project: Path
    url: str
    key: str
    # What the client is told.
    context: int
    exchanges: list[Exchange]

    def write(self, name, text):
        """Writes a file in the home folder."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def run(self, program, *arguments, **variables):
        """Runs a client, which `program` matches under `CLIENTS`, and returns its standard output and error."""
        done = subprocess.run(
            [min(CLIENTS.glob(program)), *arguments],
            cwd=self.project,
            env=environment(self.home, **variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=RUN_SECONDS,
        )
        print(done.stderr, done.stdout)
        return done

    @property
    def refusals(self):
        return [exchange for exchange in self.exchanges if exchange.status != 200]

    @property
    def conversation(self):
        """OpenCode also asks for a title, on the side."""
        return [turn for turn in self.exchanges if "Generate a title" not in str(turn.request)]

    def assert_prefix_reused(self, turns):
        """The conversation had that many turns, each of which read little but what was new."""
        assert not self.refusals
        assert len(self.conversation) == turns
        for before, after in itertools.pairwise(self.conversation):
            assert after.cached_tokens >= before.prompt_tokens - REREAD_TOKENS > 0
