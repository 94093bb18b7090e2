"""What the person on call would have seen of an archive, night by night.

python benchmarks/replay.py ARCHIVE               as of each night, in a store that has them all
python benchmarks/replay.py ARCHIVE --shuffle 1   adding the nights in a random order, with a look after each
"""

from __future__ import annotations

import argparse
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import timed

from speedtrap import Store
from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import remember, review


def looks(source: Store, scratch: Path, seed: int | None) -> Iterator[tuple[str, list[Finding]]]:
    names = source.names()
    if seed is None:
        whole = review(source)
        yield from ((name, whole.as_of(name).findings) for name in names)
        return
    store = Store(scratch)
    for name in random.Random(seed).sample(names, len(names)):
        shutil.copytree(source.folder(name), store.folder(name))
        remember(store, reviewed := review(store))
        yield name, reviewed.findings


def replay(nights: Iterator[tuple[str, list[Finding]]]) -> None:
    subjects: dict[str, tuple[str, set[str]]] = {}
    confirmed: set[str] = set()
    changed, lost, suspects, news = set(), set(), [], []
    for name, findings in nights:
        news.append(sum(finding.id not in subjects for finding in findings))
        for finding in findings:
            aspect, workloads = subjects.setdefault(finding.id, (finding.aspect, set(finding.workloads)))
            if finding.aspect != aspect or workloads.isdisjoint(finding.workloads):
                changed.add(finding.id)
        lost |= confirmed - {finding.id for finding in findings if finding.state != "suspected"}
        states = [finding.state for finding in findings]
        confirmed |= {finding.id for finding in findings if finding.state == "confirmed"}
        suspects.append(states.count("suspected"))
        first = f"{findings[0].id} {findings[0].title}" if findings else ""
        print(f"{name}  {news[-1]} new  {suspects[-1]} suspected  {states.count('confirmed'):2} confirmed  {first}")
    print(f"ids that changed subject: {len(changed)} of {len(subjects)}", *sorted(changed))
    print(f"confirmed findings that vanished or fell back: {len(lost)} of {len(confirmed)}", *sorted(lost))
    print(f"open suspects: {statistics.median(suspects):g} on the median night, at most {max(suspects)}")
    print(f"new findings: {statistics.median(news):g} on the median night, at most {max(news)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", help="anything that `speedtrap import` reads")
    parser.add_argument("--shuffle", type=int, metavar="SEED")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        timed([sys.executable, "-m", "speedtrap", "import", given.archive, "--store", f"{scratch}/all"])
        replay(looks(Store(f"{scratch}/all"), Path(scratch, "some"), given.shuffle))


if __name__ == "__main__":
    main()
