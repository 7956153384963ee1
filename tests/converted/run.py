"""Makes files as published ones are made, runs the oracles on them, and writes a table of what they say."""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import chat
import checkpoint
import torch
from families import FAMILIES, Family
from llama import Failure, Llama

HERE = Path(__file__).parent
TEXT = HERE.parent.parent / "docs/oracles.md"
# Of the median distance between two programs that do not round, as in the reference oracle.
BOUND = 0.001


@dataclass(frozen=True)
class Trial:
    """One family's files, and the checks on them. Each check returns its evidence, or raises `Failure`."""

    family: Family
    folder: Path
    llama: Llama
    programs: Path

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        source, llama = self.folder / "checkpoint", self.llama
        model = checkpoint.write(self.family, source, llama.source / "models/templates", TEXT)

        def convert(name: str, *flags: str) -> Path:
            return llama.convert(self.family, source, self.folder / f"{name}.gguf", *flags)

        plain = convert("BF16", "--outtype", "bf16")
        yield "BF16", partial(self.oracles, plain)
        yield "transformers", partial(self.against_transformers, model, plain)
        shards = llama.quantize(plain, "Q4_K_M", TEXT)
        yield "Q4_K_M shards", partial(self.oracles, shards)
        fused = convert("Q8_0", "--outtype", "q8_0", *self.family.fusions)
        yield "Q8_0 fused", partial(self.oracles, fused)
        encoder = convert("mmproj", "--mmproj", "--outtype", "f16") if self.family.encoder else None
        compare = partial(chat.compare, llama, self.programs / "strata", plain, encoder)
        yield "chat with an image" if encoder else "chat", lambda: f"distance {compare():.5f}"
        if draft := self.family.draft:
            if not draft.apart:
                yield "MTP block", partial(self.drafts, shards, "2")
            yield "MTP side file", partial(self.drafts, shards, convert("mtp", "--mtp", "--outtype", "q8_0"))

    def oracles(self, model: Path) -> str:
        folder = model.with_suffix("")
        folder.mkdir()
        manifest, bench = shutil.copy(HERE / "oracles.toml", folder), self.programs / "strata-bench"
        server = self.llama.programs / "llama-server"
        self.llama.run(bench, "record", manifest, "--model", model, "--llama-server", server)
        self.llama.run(bench, "run", manifest, "--model", model, "--out", folder / "report")
        rows = [line.split(" | ") for line in (folder / "report/report.md").read_text().splitlines()]
        return next(row[3].strip(" |") for row in rows if row[0] == "| reference")

    def against_transformers(self, model: Any, file: Path) -> str:
        """Shows that the file holds the checkpoint's model. The reference oracle has tied our truth to llama.cpp's."""
        if not (reference := next(file.with_suffix("").glob("references/*.json"), None)):
            raise Failure("nothing was recorded")
        [case] = json.loads(reference.read_text())["cases"]
        steps = [[token for token, _ in row] for row in case["decode"]]
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([case["tokens"] + [row[0] for row in steps[:-1]]])).logits
        theirs = logits[0, -len(steps) :].log_softmax(-1).gather(-1, torch.tensor(steps))
        distance = (theirs - torch.tensor(case["truth"])).abs().median()
        if not distance <= BOUND:
            raise Failure(f"llama.cpp's truth is {distance:.5f} from transformers")
        return f"llama.cpp's truth is {distance:.5f} from transformers"

    def drafts(self, model: Path, mtp: str | Path) -> str:
        """A random block's drafts are seldom right, so this shows that it runs, and not that it drafts well."""
        run = partial(self.llama.run, self.programs / "strata", "run", "-m", model, "--json", "-t", "1", "-c", "512")
        plain, drafted = (json.loads(run("--synthetic", "200", "-n", "32", "--mtp", it)) for it in ["0", mtp])
        if not (drafted["plan"]["mtp"] and drafted["drafted"]) or drafted["tokens"] != plain["tokens"]:
            raise Failure(f"{drafted['drafted']} drafts gave {drafted['tokens']}, and none {plain['tokens']}")
        return "the same tokens as without drafts"

    def rows(self) -> Iterator[list[str]]:
        try:
            for name, check in self.checks():
                try:
                    yield [self.family.name, name, "pass", check()]
                except Failure as failure:
                    yield [self.family.name, name, "fail", str(failure)]
        except Failure as failure:
            yield [self.family.name, "making the files", "fail", str(failure)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, with convert_hf_to_gguf.py")
    parser.add_argument("programs", type=Path, help="the folder of llama-server, llama-quantize and the like")
    parser.add_argument("--strata", type=Path, required=True, help="the folder of strata and strata-bench")
    parser.add_argument("--only", nargs="+", choices=[family.name for family in FAMILIES], help="by default all")
    parser.add_argument("--csv", type=Path, help="write the table here too")
    arguments = parser.parse_args()
    # On models this small, more threads only wait for each other.
    torch.set_num_threads(1)
    rows = [["family", "check", "outcome", "evidence"]]
    for family in (family for family in FAMILIES if not arguments.only or family.name in arguments.only):
        folder, passed = Path(tempfile.mkdtemp(prefix=f"{family.name}-")), True
        llama = Llama(arguments.source.resolve(), arguments.programs.resolve(), folder / "log")
        for row in Trial(family, folder, llama, arguments.strata.resolve()).rows():
            print(*row, sep=" | ", flush=True)
            rows.append(row)
            passed &= row[2] == "pass"
        if passed:
            shutil.rmtree(folder)
        else:
            print(f"{family.name}: the files and the log are in {folder}", flush=True)
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    return int(any(row[2] == "fail" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
