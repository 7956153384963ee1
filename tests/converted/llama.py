"""Makes GGUF files with llama.cpp's converter and programs."""

import importlib
import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from families import Family


class Failure(Exception):
    """A step failed, and the log says why."""


@dataclass(frozen=True)
class Llama:
    source: Path
    programs: Path
    log: Path

    def run(self, program: str | Path, *arguments: str | Path) -> str:
        """Returns what it prints. A bare name is one of llama.cpp's programs."""
        with self.log.open("a") as log:
            command = [self.programs / program, *arguments]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, text=True, errors="replace", timeout=900)
            log.write(done.stdout)
        if done.returncode:
            raise Failure(f"{Path(program).name} exited with {done.returncode}")
        return done.stdout

    def convert(self, family: Family, checkpoint: Path, out: Path, *flags: str) -> Path:
        """The converter keeps state in its classes, so each run gets a process. A fork saves importing torch again."""
        arguments = [str(checkpoint), "--outfile", str(out), *flags]
        process = multiprocessing.get_context("fork").Process(target=self._convert, args=(family, arguments))
        process.start()
        process.join()
        if process.exitcode:
            raise Failure(f"the converter failed on {out.name}")
        return out

    def _convert(self, family: Family, arguments: list[str]) -> None:
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stderr.fileno())
        sys.path[:0] = [str(self.source), str(self.source / "gguf-py")]
        sys.argv[1:] = arguments
        # It knows a pre-tokenizer only by the ids of the real vocabulary. And the transformers that it pins predates
        # most of these families, so that it reads `config.json` as it stands.
        with (
            mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=family.pre_tokenizer),
            mock.patch("conversion.base.AutoConfig", None),
        ):
            importlib.import_module("convert_hf_to_gguf").main()

    def quantize(self, model: Path, kind: str, text: Path) -> Path:
        """Returns the first of the shards, which holds no tensor."""
        matrix, whole = model.with_name("imatrix.gguf"), model.with_name(f"{kind}.gguf")
        self.run("llama-imatrix", "-m", model, "-f", text, "-o", matrix, "-c", "128", "--chunks", "1", "-t", "1")
        # DeepSeek-V4's experts are quantized already, and llama-quantize refuses the measures of its grouped matrix.
        flags = ["--allow-requantize", "--exclude-weights", "attn_output_a"]
        self.run("llama-quantize", *flags, "--imatrix", matrix, model, whole, kind, "1")
        self.run(
            "llama-gguf-split", "--split-max-tensors", "40", "--no-tensor-first-split", whole, whole.with_suffix("")
        )
        return next(model.parent.glob(f"{kind}-00001-of-*.gguf"))
