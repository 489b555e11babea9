"""The page, in a real browser."""

import json
import re
import shutil
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from lightning_hetero.monitor.record import event
from support.command import HETERO, invoke
from support.home import signal_all
from support.processes import ROOT, Program
from support.records import latest, spell, started
from support.requirements import need_program

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script><b>bold</b> & $x$"
TITLES = ["Loss", "Throughput", "Each rank's share", "Memory", "Link health"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = need_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, url, **options):
    """A page that must make no error, and ask for nothing from another place."""
    faults = []
    with browser.new_page(**options) as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url, timeout=120_000)
        yield page
    assert not faults


@contextmanager
def reported(browser, folder, **options):
    assert invoke("report", folder, "-o", folder / "run.html").exit_code == 0
    with opened(browser, (folder / "run.html").as_uri(), **options) as page:
        yield page


@contextmanager
def served(folder):
    with Program(HETERO, "dashboard", folder.name, "--port", "0", cwd=folder.parent) as server:
        server.wait_for("http://")
        yield server, re.search(r"http://\S+", server.output)[0]


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def cells(page, rank):
    return page.locator("#ranks tbody tr").nth(rank).locator("td")


def test_a_report_is_one_file_in_which_names_stay_text(tmp_path, browser):
    names, absent = [f"0 {MARKUP} cpu", "1 laptop mps:0"], {"2 attic cpu": MARKUP}
    record = started(tmp_path / "logs", names=names, metrics={MARKUP: 0.5}, ranks={"absent": absent})
    record.add(event("ranks", f"rank 1 on {MARKUP} was lost."))
    with latest(tmp_path).open("a") as file:
        file.write('{"kind":"spell","st')
    assert invoke("report", tmp_path / "logs", "-o", tmp_path / "run.html").exit_code == 0
    shutil.rmtree(tmp_path / "logs")
    with opened(browser, (tmp_path / "run.html").as_uri()) as page:
        expect(page.locator("#figures h2")).to_have_text(TITLES)
        expect(page.locator("#logged h2")).to_have_text([f"Logged: {MARKUP}"])
        expect(page.locator("dd")).to_have_text(["30", "3.333", "400.0", "1.50 times", "1.25 times"])
        expect(page.locator("#about")).to_contain_text("1 damaged line(s)")
        expect(page.locator("#details")).to_contain_text("when this report was written")
        expect(page.locator("#events td").last).to_have_text(f"rank 1 on {MARKUP} was lost.")
        expect(cells(page, 0)).to_have_text(["0", MARKUP, "cpu", "-", "75%", "300.0", "428.6", "30%", ""])
        expect(cells(page, 2)).to_have_text(["2", "attic", "cpu", f"Sits out. {MARKUP}"])
        shares = card(page, "Each rank's share").locator(".js-plotly-plot")
        assert shares.evaluate("plot => plot.data.map(each => each.y)") == [[75] * 3, [25] * 3, [0] * 3]
        assert page.locator("img, b").count() == 0
        assert page.title() == "Running · hetero"


def test_the_figures_show_every_value_and_the_tiles_the_latest(tmp_path, browser):
    metrics, owned = {f"train {number}": 1.0 for number in range(10)}, {"0 tower cuda:0": 3e6, "1 laptop cpu": 1e6}
    record = started(tmp_path, 10, metrics=metrics, not_finite={"inf": 1}, ranks={"optimizer_bytes": owned})
    # Rank 0 becomes the slow one.
    slow = {"0 tower cuda:0": [10, 20, 0, 1, 0, 0, 1], "1 laptop cpu": [10, 40, 0, 0.25, 0, 0.75, 1]}
    for step in (110, 120):
        record.add(spell(step, ranks=slow, equal=3, alone=0.5, loss=None, not_finite={"nan": 10}, round=8))
    record.add({"kind": "result", "metrics": {"val_loss": 0.25}})
    record.end(None)
    with reported(browser, tmp_path) as page:
        expect(page.locator("dd")).to_have_text(["120", "NaN", "60.0", "3.00 times", "0.50 times"])
        footnotes = ["rounds of 8", "30 so far", "343.3 over the whole run", "about 20.0", "about 120.0"]
        expect(page.locator("#tiles small")).to_contain_text(footnotes)
        expect(cells(page, 0)).to_contain_text(["33%", "20.0", "20.0", "0%", "3.0 MB (75%)"])
        expect(cells(page, 1)).to_contain_text(["67%", "40.0", "160.0", "75%", "1.0 MB (25%)"])
        first, second = (each.bounding_box()["width"] for each in page.locator(".bar .compute").all())
        assert first == pytest.approx(4 * second, rel=0.02)
        assert card(page, "Loss").locator(".trace .js-line").first.bounding_box()["width"] > 100
        expect(card(page, "Loss").locator(".point")).to_have_count(12)
        expect(card(page, "Local steps")).to_be_visible()
        expect(page.locator("#logged h2")).to_have_count(11)
        assert card(page, "Logged: val_loss").locator(".point").bounding_box()["width"] > 5


def test_twelve_ranks_with_long_names_are_readable_and_a_swipe_scrolls(tmp_path, browser):
    started(tmp_path, names=[f"{rank} {'a-very-long-host-name.' * 4}example cpu" for rank in range(12)])
    with reported(browser, tmp_path) as page:
        shares = card(page, "Each rank's share")
        expect(shares.locator(".legendtext")).to_have_text([f"rank {rank}" for rank in range(12)])
        assert len(set(shares.locator(".js-plotly-plot").evaluate("plot => plot.data.map(e => e.line.color)"))) == 12
        assert shares.locator(".nsewdrag").bounding_box()["height"] > 150
        assert min(each.bounding_box()["width"] for each in page.locator(".bar").all()) >= 200
    with reported(browser, tmp_path, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True) as page:
        (plot := card(page, "Loss").locator(".js-plotly-plot")).scroll_into_view_if_needed()
        box, before = plot.bounding_box(), page.evaluate("scrollY")
        session, x, y = page.context.new_cdp_session(page), box["x"] + 200, box["y"] + 190
        for kind, up in [("touchStart", 0), *(("touchMove", up) for up in range(10, 130, 10))]:
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x + up / 4, "y": y - up}]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("before => scrollY > before + 50", arg=before)
        assert plot.evaluate("plot => plot.layout.xaxis.autorange && plot.layout.yaxis.autorange")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_record_of_the_first_release_is_drawn(tmp_path, browser):
    shutil.copy(ROOT / "tests/stored/record-1-2b9f8f7.jsonl", tmp_path / "hetero-1.jsonl")
    with reported(browser, tmp_path) as page:
        expect(page.locator("#state")).to_have_text("Finished")
        expect(page.locator(".bar")).to_have_count(2)
        assert card(page, "Loss").locator(".point").bounding_box()["width"] > 5


def test_the_dashboard_follows_runs_from_before_their_start_to_their_end(tmp_path, browser):
    with served(tmp_path / "logs") as (server, url), opened(browser, url) as page:
        listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        colours = []

        def expect_state(text):
            expect(page.locator("#state")).to_contain_text(text)
            colours.append(page.locator("#state").evaluate("badge => getComputedStyle(badge).backgroundColor"))

        expect_state("Waiting for a run")
        record = started(tmp_path / "logs/version_0")
        expect_state("Running")
        started(tmp_path / "logs/version_1", 1).end(MemoryError("no room"))
        record.add(spell(40))
        expect(page.locator("option")).to_contain_text(["The latest", "Running", "Stopped"])
        expect(page.locator("dd").first).to_have_text("40")
        page.select_option("#runs", index=2)
        expect_state("Stopped")
        page.reload()
        expect(page.locator("#details")).to_have_text("MemoryError: no room")
        page.select_option("#runs", index=0)
        record.end(None)
        expect_state("Finished")
        (tmp_path / "logs/hetero-0.jsonl").write_text('{"kind":"run","format":1,"started":1000}\n')
        expect(page.locator("option")).to_have_count(4)
        page.select_option("#runs", index=3)
        expect_state("Died")

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            direct.open(urllib.request.Request(f"{url}/view.json", headers={"Host": "elsewhere.invalid"}))
        started(tmp_path / "private")
        assert json.load(direct.open(f"{url}/view.json?run={latest(tmp_path / 'private')}"))["tiles"] == []
        taken = invoke("dashboard", "logs", "--port", url.rpartition(":")[2])
        assert (taken.exit_code, "cannot be used" in taken.output) == (1, True)

        server.process.send_signal(signal.SIGSTOP)
        expect_state("not answering")
        assert len(set(colours)) == 6
        server.process.send_signal(signal.SIGCONT)
        expect_state("Died")
        server.process.send_signal(signal.SIGINT)
        assert server.finish(30) == 0
        expect_state("not answering")


@pytest.mark.external
def test_a_real_run_in_which_ranks_join_one_is_lost_and_one_sits_out(home, browser):
    alpha, beta, gamma, _ = home.lan.hosts
    run = home.share(slow="gamma", samples=6000, batch_size=48)
    with served(alpha.files / "project") as (_, url), opened(browser, url) as page:
        rows = page.locator("#ranks tbody tr")
        expect(page.locator("#state")).to_have_text("Running")
        home.join(beta)
        expect(rows.filter(has_text="beta").locator(".bar")).to_be_visible(timeout=120_000)
        signal_all(beta, signal.SIGKILL)
        expect(rows.filter(has_text="beta")).to_contain_text("Has left.")
        expect(rows.filter(has_text="alpha")).to_contain_text("100%")
        home.join(gamma)
        expect(rows.filter(has_text="gamma")).to_contain_text("Sits out. It slowed training down.", timeout=120_000)
        events = page.locator("#events")
        expect(events).to_contain_text(re.compile("on beta.* is joining"))
        expect(events).to_contain_text(re.compile(r"going on without rank \d+ beta"))
        home.stop()
        home.finish(run)
        expect(page.locator("#state")).to_have_text("Finished")


def test_a_report_names_the_other_runs(tmp_path):
    started(tmp_path / "first").end(None)
    other = latest(tmp_path)
    started(tmp_path / "second")
    result = invoke("report", tmp_path, "--json")
    assert (json.loads(result.stdout)["state"], str(other) in result.stderr) == ("running", True)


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
