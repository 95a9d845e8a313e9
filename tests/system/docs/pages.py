"""Runs the `sh` blocks of each page in one shell, in a network, a process tree and a folder of the page's own.

A command that fails, or an HTTP error, fails the page. A comment on the line before a block changes how it is run:
`<!-- not run: REASON -->` or `<!-- run in the background -->`. A page that starts no node gets that of fixture.sh.

A `python` or `ts` block that imports the SDK is a whole program, and is run too, with the installed package. One that
does not end by itself has `<!-- stop it once it prints: TEXT -->`, and finds events in `orders`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
BLOCK = re.compile(
    r"^(?:<!-- (?P<note>.*) -->\n)?```(?P<language>sh|python|ts)\n(?P<commands>(?:.*\n)*?)```$", re.MULTILINE
)
IMPORTS_THE_SDK = re.compile(r'^import (weirline|.* from "weirline";)$', re.MULTILINE)
STARTS_A_NODE = re.compile(r"(weirline|--) serve")
PAGE_SECONDS = 180


def commands_of(note, language, text):
    if language == "sh":
        return text
    program = f"run_{language} {shlex.quote(text)}"
    if until := note.partition("stop it once it prints: ")[2]:
        return f"stop_once_it_prints {shlex.quote(until)} {program}\n"
    return f"({program})\n"


def blocks_of(text):
    matches = [it for it in BLOCK.finditer(text) if it["language"] == "sh" or IMPORTS_THE_SDK.search(it["commands"])]
    found = [(it["note"] or "", commands_of(it["note"] or "", it["language"], it["commands"])) for it in matches]
    return [(note, commands) for note, commands in found if not note.startswith("not run: ")]


def script_of(blocks):
    lines = ["set -e -o pipefail", "ip link set lo up", f"source {shlex.quote(str(HERE / 'fixture.sh'))}"]
    needs_node = not any(STARTS_A_NODE.search(commands) for _, commands in blocks)
    if needs_node:
        lines.append("start_node")
    for note, commands in blocks:
        if needs_node:
            lines.append("forget_orders" if "topic create orders" in commands else "make_orders")
        if note == "run in the background":
            commands = f"{{\n{commands}}} &\nwait_for_node"
        lines += ["set -x", commands, "{ set +x; } 2>/dev/null"]
    return "\n".join(lines)


def run(script):
    """Gives what the script printed if it failed, and None if it did not."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for folder in ("bin", "work"):
            (home / folder).mkdir()
        (home / "bin/weirline").symlink_to(os.environ["WEIRLINE_BINARY"])
        (home / "bin/cargo").symlink_to(HERE / "cargo")
        shutil.copytree("docs", home / "work/docs")
        (home / ".curlrc").write_text("fail\nno-progress-meter\n")
        (home / "page.sh").write_text(script)
        environment = {**os.environ, "HOME": name, "PATH": f"{home}/bin:{os.environ['PATH']}"}
        alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with (home / "output").open("w+", errors="replace") as output:
            status = subprocess.run(
                ["timeout", "--signal=KILL", str(PAGE_SECONDS), *alone, "bash", home / "page.sh"],
                cwd=home / "work",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                check=False,
            ).returncode
            output.seek(0)
            return None if status == 0 else f"{output.read()[-4000:]}\nexit status {status}"


def main():
    for planted in ("weirline topic show nothing", "curl localhost:7680/v1/topics/nothing"):
        assert run(script_of(blocks_of(f"```sh\n{planted}\ntrue\n```\n"))), f"`{planted}` did not fail its page"
    assert run(script_of(blocks_of("```python\nimport weirline\nweirline.Client().delete_topic('/')\n```\n")))
    pages = [Path(name) for name in sys.argv[1:]] or [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]
    passed = failed = 0
    for page in pages:
        if blocks := blocks_of(page.read_text()):
            started = time.monotonic()
            failure = run(script_of(blocks))
            print(f"{page}: {'FAILED' if failure else 'ok'} in {time.monotonic() - started:.0f}s", flush=True)
            if failure:
                print(failure, flush=True)
            passed, failed = passed + (not failure), failed + bool(failure)
    print(f"pages: {passed} passed, {failed} failed")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
