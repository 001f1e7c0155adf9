"""Times this library beside its peers. Contenders alternate on one core, and each row is a ratio from one run.

The exit status is 1 if a row could not be measured. A missed target is reported, and is not an error.
"""

import argparse
import collections
import json
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import files, text
from harness.measure import SCHEDULES, measure
from harness.rows import all_rows, select
from harness.workers import Workers, peers_python

_LOG = files.ROOT / "build" / "bench-peers.log"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="PATTERN", help="the rows whose group/name contains one of these")
    add("--list", action="store_true", help="name the rows, and run none")
    add("--quick", action="store_true", help="tiny work, to see that everything runs; its figures mean nothing")
    add("--sb3", action="store_true", help="also race Stable-Baselines3, which takes many minutes")
    add("--peers-python", metavar="PATH", help="an interpreter with benchmarks/peers.txt installed")
    add("--output", type=Path, help="by default benchmarks/results/peers.json, and none with --only or --quick")
    add("--merge", action="store_true", help="replace only the measured rows in the output file")
    return parser


def output_path(arguments: argparse.Namespace) -> Path | None:
    is_whole = not (arguments.only or arguments.quick)
    return arguments.output or (files.PEERS_JSON if is_whole or arguments.merge else None)


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    records = {record["name"]: record for record in (*old["rows"], *new["rows"])}
    rows = [records[row.name] for row in all_rows(with_sb3=True) if row.name in records]
    return new | {"versions": old["versions"] | new["versions"], "rows": rows}


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    output, earlier = output_path(arguments), None
    try:
        rows = select(all_rows(arguments.quick, arguments.sb3), arguments.only)
        if arguments.merge and output:
            earlier = json.loads(output.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if earlier and (arguments.quick or earlier["quick"] or earlier["hardware"] != files.hardware()):
        parser.error("--merge joins only full-sized runs on the same hardware.")
    if arguments.list:
        print("\n".join(f"{row.group}/{row.name}" for row in rows))
        return 0
    peers = None
    if arguments.peers_python:
        found = shutil.which(arguments.peers_python) or parser.error(f"Cannot run {arguments.peers_python}.")
        peers = Path(found).absolute()  # resolving the link would leave the virtual environment
    elif any(peer.library != "ours" for row in rows for peer in row.peers):
        peers = peers_python()

    records: list[dict[str, Any]] = []
    started = time.monotonic()
    _LOG.parent.mkdir(exist_ok=True)
    with _LOG.open("w") as log, closing(Workers(peers, log)) as workers:
        for record in measure(rows, workers, arguments.quick):
            if not records or records[-1]["group"] != record["group"]:
                print("\n" + text.console_line([record["group"].upper(), "ours", "peer", "ratio", "target", ""]))
            print(text.console_row(record), flush=True)
            records.append(record)
    counts = collections.Counter(record["status"] for record in records)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("met", "missed", "failed"))
    print(f"\n{tally}, in {time.monotonic() - started:.0f} s. The workers' output is in {_LOG}.")
    if arguments.quick:
        print("This was a quick run: its figures mean nothing.")
    if output:
        method = {"quick": arguments.quick, "rounds": {group: rounds for group, (rounds, _) in SCHEDULES.items()}}
        content = {"hardware": files.hardware(), "versions": workers.versions, **method, "rows": records}
        files.write_json(output, merged(earlier, content) if earlier else content)
        print(f"Wrote {output}.")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
