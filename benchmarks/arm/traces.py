"""The instructions that a program executes under QEMU, and the cycles that llvm-mca gives them."""

from __future__ import annotations

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

# The first with models of all the Neoverse cores here is 19.
LLVM = os.environ.get("LLVM_VERSION", "22")

# A block is a run of instructions up to a branch: its address, and then their encodings.
Block = tuple[int, ...]

_WINDOWS, _WINDOW = 30, 400
# Steps of this share of the text fall in with no loop.
_GOLDEN = 0.618034
_MARK = 0xD5032FFF
_TARGET = ("-triple=aarch64", "-mattr=+v8.6a,+fullfp16")


def traced(program: Path, processor: str, script: str) -> Iterator[list[Block]]:
    """The blocks between each two marks, in the order in which they ran."""
    command = ["qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu"]
    with subprocess.Popen(
        [*command, "-d", "in_asm,exec,nochain", program],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as qemu:
        qemu.stdin.write(script)
        qemu.stdin.close()
        blocks = _blocks(qemu.stderr)
        for block in blocks:
            if _MARK in block:
                yield list(iter(lambda: None if _MARK in (b := next(blocks)) else b, None))
    if qemu.returncode:
        raise RuntimeError(f"{program.name} ended with status {qemu.returncode}.")


def _blocks(log: Iterable[str]) -> Iterator[Block]:
    """QEMU lists a block when it translates it, and names it each time that it runs."""
    known: dict[str, Block] = {}
    listed: list[int] = []
    for line in log:
        if line.startswith("0x"):
            address, encoding = line.split()[:2]
            listed += [int(encoding, 16)] if listed else [int(address[:-1], 16), int(encoding, 16)]
        elif line.startswith("Trace"):
            if listed:
                known[line], listed = tuple(listed), []
            yield known[line]


def growing(smaller: Sequence[Block], larger: Sequence[Block]) -> list[int]:
    """The instructions of a job, less what a job of twice the size does not do twice as often."""
    grown, kept = Counter(larger) - Counter(smaller), []
    for block in reversed(smaller):
        if grown[block] > 0:
            grown[block] -= 1
            kept.append(block)
    return [encoding for block in reversed(kept) for encoding in block[1:]]


def assembly(instructions: Sequence[int]) -> str:
    """Their text, one to a line."""
    distinct = list(set(instructions))
    data = "\n".join(" ".join(map(hex, each.to_bytes(4, "little"))) for each in distinct)
    lines = _llvm("mc", data, "--disassemble", *_TARGET).replace("\t.text\n", "").splitlines()
    text = dict(zip(distinct, lines, strict=True))
    return "\n".join(map(text.__getitem__, instructions))


def cycles(text: str, core: str) -> float:
    """The cycles of one pass, if every load hits the first cache and every branch is foreseen.

    llvm-mca is slow, so it is given windows from all over the text, and its result is scaled.
    """
    lines = text.splitlines()
    starts = (int(i * _GOLDEN % 1 * (len(lines) - _WINDOW)) for i in range(1, _WINDOWS + 1))
    sample = [line for start in starts for line in lines[start : start + _WINDOW]]
    options = ("-iterations=1", "-call-latency=1", "-all-views=false", "-summary-view")
    # The model of Apple's cores lacks the atomic instruction with which a thread takes its share.
    options += ("-skip-unsupported-instructions=lack-sched",)
    report = _llvm("mca", "\n".join(sample), "-mtriple=aarch64", f"-mcpu={core}", *options)
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) * len(lines) / len(sample)


def _llvm(tool: str, text: str, *options: str) -> str:
    command = [f"llvm-{tool}-{LLVM}", *options]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
