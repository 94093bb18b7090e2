"""A dashboard server on loopback, its data files, and a real browser that notes whatever goes wrong."""

import contextlib
import csv
import io
import json
import shutil
import threading
from pathlib import Path

import pytest

from speedtrap.dashboard import server

WIDE, NARROW = {"width": 1360, "height": 860}, {"width": 375, "height": 740}


@contextlib.contextmanager
def serving(store, hosts=()):
    with server.listen("127.0.0.1", 0) as listener:
        running = server.server(store, hosts)
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        try:
            yield server.address_of(listener)
        finally:
            running.should_exit = running.force_exit = True
            thread.join()


def content_of(script):
    arguments = script.partition("speedtrap.receive(")[2].rstrip().removesuffix(");")
    return json.loads(json.loads(f"[{arguments}]")[1])


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with (
        playwright.sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=program)) as browser,
    ):
        yield browser


class Visit:
    """One tab on one dashboard."""

    def __init__(self, page, address):
        self.page, self.address, self.problems = page, address, []
        home = address.removesuffix("index.html")
        page.set_default_timeout(20_000)
        page.on("console", lambda message: self.problems.append(f"{message.type}: {message.text}"))
        page.on("pageerror", lambda error: self.problems.append(error.stack))
        page.on("dialog", lambda dialog: self.problems.append(f"dialog: {dialog.message}"))
        page.on("request", lambda request: request.url.startswith(home) or self.problems.append(request.url))

    def open(self, view=""):
        if not self.page.url.startswith(self.address):
            self.page.goto(f"{self.address}#/{view}")
            return self.settle()
        return self.after(lambda: self.page.evaluate("(hash) => void (location.hash = hash)", f"#/{view}"))

    def after(self, action):
        """Does something that draws a view, and waits until it is drawn."""
        self.page.evaluate("document.getElementById('main').removeAttribute('aria-busy')")
        action()
        return self.settle()

    def click(self, name, role="link"):
        return self.after(self.page.get_by_role(role, name=name, exact=isinstance(name, str)).first.click)

    def settle(self):
        self.page.wait_for_selector("main[aria-busy=false]")
        return self.page

    def text(self, selector="main"):
        return " ".join(self.page.inner_text(selector).split())

    def copied_command(self):
        self.page.locator(".picks .command button").click()
        return self.page.evaluate("navigator.clipboard.readText()")

    def download(self, table):
        with self.page.expect_download() as started:
            self.page.click(f"#{table}-csv")
        text = Path(started.value.path()).read_bytes().decode("utf-8-sig")
        return list(csv.DictReader(io.StringIO(text, newline="")))


@contextlib.contextmanager
def visiting(browser, address, viewport=WIDE, **options):
    """Fails on anything in the console, and on any request that leaves the dashboard."""
    with contextlib.closing(browser.new_context(viewport=viewport, **options)) as context:
        visit = Visit(context.new_page(), address)
        yield visit
        assert visit.problems == []
