"""The page, in a real browser."""

import json
import os
import re
import shutil
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from hetero_cli.record import latest
from lightning_hetero.monitor.record import event
from support.command import HETERO, invoke
from support.processes import Program
from support.records import spell, started
from support.requirements import need_program

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script><b>bold</b> & $x$"
TITLES = ["Loss", "Throughput", "Each rank's share", "Each rank's average step", "Memory", "Link health"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = need_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, url):
    """A page that must make no error, and ask for nothing from another place."""
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url, timeout=120_000)
        yield page
    assert not faults


def test_a_report_is_one_file_in_which_names_stay_text(tmp_path, browser):
    record = started(tmp_path / "logs", names=[f"0 {MARKUP} cpu", "1 laptop mps:0"], metrics={MARKUP: 0.5})
    record.add(event("ranks", f"rank 1 on {MARKUP} was lost."))
    with latest(tmp_path).open("a") as file:
        file.write('{"kind":"spell","st')
    assert invoke("report", tmp_path / "logs", "-o", tmp_path / "run.html").exit_code == 0
    shutil.rmtree(tmp_path / "logs")
    with opened(browser, (tmp_path / "run.html").as_uri()) as page:
        expect(page.locator("#figures h2")).to_have_text(TITLES)
        expect(page.locator("#logged h2")).to_have_text([f"Logged: {MARKUP}"])
        expect(page.locator("dd")).to_have_text(["30", "3.333", "400.0", "1.50 times"])
        expect(page.locator("#about")).to_contain_text("1 damaged line(s)")
        expect(page.locator("#events td").last).to_have_text(f"rank 1 on {MARKUP} was lost.")
        cards = page.locator("#figures section")
        expect(cards.nth(1).locator(".legendtext")).to_have_text(["measured", "equal split (estimate)"])
        expect(cards.nth(2).locator(".legendtext")).to_have_text([f"0 {MARKUP} cpu", "1 laptop mps:0"])
        expect(cards.nth(3).locator(".ytick")).to_have_text(["1 laptop mps:0", f"0 {MARKUP} cpu"])
        shares = cards.nth(2).locator(".js-plotly-plot").evaluate("plot => plot.data.map(each => each.y)")
        assert shares == [[75] * 3, [25] * 3]
        assert page.locator("img, b").count() == 0
        assert page.title() == "hetero"


def test_the_dashboard_follows_a_run_from_before_its_start_to_its_end(tmp_path, browser):
    with Program(HETERO, "dashboard", "logs", "--port", "0", cwd=tmp_path) as server:
        server.wait_for("http://")
        url = re.search(r"http://\S+", server.output)[0]
        listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        with opened(browser, url) as page:
            expect(page.locator("#state")).to_have_text("Waiting for a run")
            record = started(tmp_path / "logs/version_0")
            expect(page.locator("dd").first).to_have_text("30")
            record.add(spell(40))
            expect(page.locator("dd").first).to_have_text("40")
            os.utime(latest(tmp_path), (0, 0))
            expect(page.locator("#state")).to_contain_text("No news for")
            record.end(None)
            expect(page.locator("#state")).to_have_text("Finished")
            started(tmp_path / "logs/version_1", 1).end(MemoryError("no room"))
            expect(page.locator("#state")).to_have_text("Stopped by MemoryError: no room")

            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with pytest.raises(urllib.error.HTTPError, match="400"):
                direct.open(urllib.request.Request(f"{url}/view.json", headers={"Host": "elsewhere.invalid"}))
            taken = invoke("dashboard", "logs", "--port", url.rpartition(":")[2])
            assert (taken.exit_code, "cannot be used" in taken.output) == (1, True)

            server.process.send_signal(signal.SIGINT)
            assert server.finish(30) == 0
            expect(page.locator("#state")).to_contain_text("does not answer")


def test_a_summary_as_json_writes_no_file(tmp_path):
    started(tmp_path).end(None)
    summary = json.loads(invoke("report", tmp_path, "--json").stdout)
    assert (summary["state"], summary["samples"], summary["samples_per_second"]) == ("finished", 1200, 400)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no record"),
        ("", "does not start as"),
        ("[1]", "does not start as"),
        ('{"kind":"run","format":2,"started":0}', "has format 2"),
    ],
)
def test_what_is_no_record_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "hetero-1.jsonl").write_text(content)
    result = invoke("report", tmp_path)
    assert (result.exit_code, message in result.output) == (1, True)


def test_a_report_does_not_overwrite_its_record(tmp_path):
    started(tmp_path)
    assert invoke("report", tmp_path, "-o", latest(tmp_path)).exit_code == 2
    assert json.loads(invoke("report", tmp_path, "--json").stdout)["samples"] == 1200
