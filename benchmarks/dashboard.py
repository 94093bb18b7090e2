"""How quick the dashboard is on a store, such as one from `history.py build`. Needs Playwright and Chromium.

    python benchmarks/dashboard.py views STORE      each view, served, in a browser with an empty cache
    python benchmarks/dashboard.py export STORE     the static export, then each view from disk
    python benchmarks/dashboard.py readers STORE    twenty readers while nights are imported

Each leaves the store as it found it.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
from history import SPEEDTRAP, report_process, upstream_night
from playwright.sync_api import Browser, sync_playwright

READERS, NIGHTS, ROUNDS = 20, 3, 3
# A new window keeps the processor busy for a while, and a reader looks at a view before the next click.
STARTING_MS, READING_MS = 2000, 300
# Until the frame after the view is in place, which is when its charts are drawn.
DRAWN = """(hash) => new Promise((resolve) => {
  const main = document.getElementById("main"), start = hash ? performance.now() : 0;
  const check = () => main.getAttribute("aria-busy") === "false" && resolve(performance.now() - start);
  new MutationObserver(check).observe(main, {attributeFilter: ["aria-busy"]});
  if (hash) location.hash = hash; else check();
})"""


@contextlib.contextmanager
def serving(store: Path) -> Iterator[str]:
    start = time.perf_counter()
    command = [*SPEEDTRAP, "dashboard", "--store", store, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip() or sys.exit("the server did not start")
            memory = psutil.Process(server.pid).memory_info().rss
            print(f"{'start the server':34}{time.perf_counter() - start:8.2f} s  {memory / 1e6:.0f} MB")
            yield address
        finally:
            server.terminate()


def later_views(site: dict[str, Any], turn: int) -> dict[str, str]:
    """Another workload and other runs at each turn, so that the server has not prepared them before."""
    runs, workload = [run["name"] for run in site["runs"]], site["workloads"][turn]
    configs, named = site["choices"]["config"], f"suite={workload['suite']}&workload={workload['workload']}"
    finding = {"one finding": f"findings?id={site['findings'][turn]['id']}"} if site["findings"][turn:] else {}
    return {
        "trends": "trends",
        "trends, all time": "trends?days=all",
        "trends of one suite": f"trends?suite={workload['suite']}",
        "workload": f"workload?{named}",
        "compare two runs": f"compare?base={runs[turn]}&new={runs[-1 - turn]}",
        "compare two configs": f"configs?base={configs[turn % len(configs)]}",
        "findings": "findings",
        **finding,
        "status": "grid",
        "micro": "micro",
        "overview, all time": "overview?days=all",
        "two picks, explained": f"workload?{named}&pick={runs[-2 - turn]},{runs[-1 - turn]}",
        "overview, with an end date": f"overview?to={site['runs'][-2 - 3 * turn]['started'][:10]}",
    }


def one_visit(browser: Browser, address: str, turn: int) -> Iterator[tuple[str, float, float, int]]:
    """Each view's milliseconds, those that the page's own thread worked, and its bytes on the wire or from disk."""
    page = browser.new_page(viewport={"width": 1360, "height": 860})
    page.on("pageerror", lambda error: sys.exit(str(error)))
    sizes: list[int] = []
    tools = page.context.new_cdp_session(page)
    tools.send("Network.enable")
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    tools.on("Network.loadingFinished", lambda event: sizes.append(event["encodedDataLength"]))

    def worked_ms() -> float:
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(1000 * each["value"] for each in metrics if each["name"] == "TaskDuration")

    page.wait_for_timeout(STARTING_MS)
    page.goto(address, wait_until="domcontentloaded")
    yield "first view", page.evaluate(DRAWN, ""), worked_ms(), sum(sizes)
    for label, view in later_views(page.evaluate("site"), turn).items():
        page.wait_for_timeout(READING_MS)
        sizes.clear()
        before = worked_ms()
        yield label, page.evaluate(DRAWN, f"#/{view}"), worked_ms() - before, sum(sizes)
    page.close()


def time_views(address: str) -> None:
    found: dict[str, list[list[float]]] = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for turn in range(ROUNDS):
            for label, *figures in one_visit(browser, address, turn):
                found.setdefault(label, []).append(figures)
    for label, visits in found.items():
        times, worked, sizes = zip(*visits, strict=True)
        spread = f"slowest {max(times):.0f}; the page's CPU {statistics.median(worked):.0f}"
        print(f"{label:34}{statistics.median(times):8.0f} ms ({spread}) {max(sizes) / 1000:.0f} kB")


def time_export(store: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        report_process("export", [*SPEEDTRAP, "dashboard", "--store", store, "--out", out])
        sizes = [path.stat().st_size for path in Path(out).rglob("*") if path.is_file()]
        print(f"{len(sizes)} files, {sum(sizes) / 1e6:.0f} MB")
        time_views(Path(out, "index.html").as_uri())


def fetch(client: httpx.Client, name: str) -> Any:
    text = client.get(f"data/{name}.js").raise_for_status().text
    return json.loads(json.loads(f"[{text.removeprefix('speedtrap.receive(').rstrip().removesuffix(');')}]")[1])


def read_until(address: str, run_count: int, seed: int) -> list[float]:
    """Each visit's seconds, until the page has so many runs. Any error ends the benchmark."""
    draw, visits = random.Random(seed), []
    with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
        while True:
            start, site = time.perf_counter(), fetch(client, "site")
            for name in (
                "summaries",
                f"workload-{draw.choice(site['workloads'])['id']}",
                f"run-{draw.choice(site['runs'])['id']}",
            ):
                fetch(client, name)
            visits.append(time.perf_counter() - start)
            if len(site["runs"]) >= run_count:
                return visits
            time.sleep(draw.uniform(0, 2))


def time_readers(store: Path) -> None:
    count = len(list((store / "runs").iterdir()))
    with tempfile.TemporaryDirectory() as scratch, serving(store) as address, ThreadPoolExecutor(READERS) as pool:
        folders = [upstream_night(Path(scratch), count + night) for night in range(NIGHTS)]
        try:
            readers = [pool.submit(read_until, address, count + NIGHTS, seed) for seed in range(READERS)]
            report_process(f"import {NIGHTS} nights", [*SPEEDTRAP, "import", "--store", store, *folders])
            imported = time.perf_counter()
            visits = [seconds for reader in readers for seconds in reader.result()]
            print(f"all {READERS} readers had them {time.perf_counter() - imported:.1f} s later")
            print(f"{4 * len(visits)} requests, no error")
            print(f"a visit of four took {statistics.median(visits):.2f} s (slowest {max(visits):.2f})")
        finally:
            for folder in folders:
                for top in ("runs", "originals"):
                    shutil.rmtree(store / top / folder.name, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["views", "export", "readers"])
    parser.add_argument("store", type=Path)
    given = parser.parse_args()
    if given.action == "views":
        with serving(given.store) as address:
            time_views(address)
    elif given.action == "export":
        time_export(given.store)
    else:
        time_readers(given.store)


if __name__ == "__main__":
    main()
