"""The page in a real browser. Any console error or outside request fails the test."""

from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from testbed.waiting import eventually
from tests.history.explain.shortened import trim_to
from tests.history.stored import space_snapshots
from tests.web.browsing import address, enter, is_loaded, shows_offset
from tests.web.story import MARKUP, SCENE_MS, crowd, story, submit

# The colours of the story's two queues.
RESEARCH, VISION = "0,114,178", "230,159,0"
COLOURS_ON_THE_MAP = """canvas => {
  const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const seen = new Set();
  for (let at = 0; at < data.length; at += 4 * 97) seen.add(data.slice(at, at + 3).join());
  return [...seen];
}"""
# The clock stands still, since a pause in a drag begins a new step of the browser's history.
DRAG = """(slider, offsets) => {
  const now = performance.now();
  performance.now = () => now;
  const addresses = offsets.map(offset => {
    slider.value = offset;
    slider.dispatchEvent(new Event("input"));
    return new URLSearchParams(location.search).get("at");
  });
  delete performance.now;
  return addresses;
}"""
# Without the timer of main.js's SLOW_MS, after which the page shows previews and no older moments.
NEVER_SLOW = """const setTimer = setTimeout;
window.setTimeout = (run, ms) => (ms === 400 ? null : setTimer(run, ms));"""
# It keeps back the answers whose URLs have the text, in the page and deaf to aborts: a slow
# machine may also hand over an answer that came before its request was given up.
DELAY = """text => {
  const [fetchNow, gate, answers] = [fetch, Promise.withResolvers(), []];
  window.fetch = async (url, options) => {
    if (!String(url).includes(text)) return fetchNow(url, options);
    const response = await fetchNow(url);
    const body = await response.text();
    answers.push(body);
    await gate.promise;
    return Object.assign(response, {text: async () => body});
  };
  const release = () => new Promise(handled => { gate.resolve(); setTimeout(handled); });
  return {answers, release};
}"""


class Delay:
    def __init__(self, page, text):
        self._handle = page.evaluate_handle(DELAY, text)

    def wait(self):
        eventually(lambda: self._handle.evaluate("delay => delay.answers.length"))

    def release(self):
        """It returns when the page has dealt with the answers."""
        self.wait()
        self._handle.evaluate("delay => delay.release()")


def queues_on_the_map(page):
    return {RESEARCH, VISION} & set(page.locator("canvas").evaluate(COLOURS_ON_THE_MAP))


def test_the_slider_moves_every_view_and_back_undoes_it(visit, shown, told):
    page = visit(shown)
    assert queues_on_the_map(page) == {RESEARCH, VISION}
    expect(page.locator("#slider")).to_be_enabled()
    track = page.locator("#slider").bounding_box()
    middle = track["y"] + track["height"] / 2

    page.mouse.move(track["x"] + track["width"] - 5, middle)
    page.mouse.down()
    page.mouse.move(track["x"] + track["width"] * told.borrowed / told.settled, middle, steps=8)
    page.mouse.up()

    shows_offset(page, told.borrowed)
    expect(page.locator("#time")).to_have_text("2026-01-05 00:10:00 UTC")
    assert queues_on_the_map(page) == {VISION}
    page.get_by_role("link", name="Queues").click()
    vision = page.get_by_role("row", name="vision").get_by_role("cell")
    expect(vision.nth(2)).to_have_text("16")
    page.get_by_role("link", name="Pending", exact=True).click()
    expect(page.locator(".pending tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Decisions").click()
    expect(page.locator(".feed")).to_contain_text("vision/sweep-0")
    expect(page.locator(".feed")).not_to_contain_text("research/tune")

    page.locator("#slider").fill(str(told.settled))
    expect(page.locator(".feed")).to_contain_text("research/tune")
    eventually(lambda: address(page)["at"] == str(told.settled))
    page.go_back()
    shows_offset(page, told.borrowed)
    page.go_forward()
    shows_offset(page, told.settled)


def test_the_address_keeps_up_with_a_drag_which_is_one_step_back(visit, shown, told):
    page = visit(shown, f"?at={told.settled}")
    slider = page.locator("#slider")
    expect(slider).to_be_enabled()

    # More moves than a browser lets a page write to its history.
    addresses = slider.evaluate(DRAG, [1, 2, 3] * 100 + [told.borrowed])

    assert addresses[:3] == ["1", "2", "3"]
    eventually(lambda: address(page)["at"] == str(told.borrowed))
    page.go_back()
    assert address(page)["at"] == str(told.settled)


def test_a_search_leads_to_an_explanation_whose_url_can_be_shared(visit, shown):
    page = visit(shown, "?view=decisions")

    page.get_by_role("searchbox", name="Search pods").fill("reclaim")
    expect(page.locator(".feed tbody tr")).to_have_count(1)
    page.locator(".feed tbody a").first.click()
    page.locator(".step", has_text="Evict for research/tune").get_by_role("link").first.click()

    expect(page.locator("#panel")).to_contain_text("Why it is being evicted")
    expect(page.locator("#panel .lead").first).to_contain_text("research/tune")
    assert address(page).keys() == {"view", "q", "at", "pod", "asof"}
    other = visit(shown, f"?{urlsplit(page.url).query}")
    expect(other.get_by_role("searchbox", name="Search pods")).to_have_value("reclaim")
    for part in ("#panel", ".feed", "#summary", "#time"):
        expect(other.locator(part)).to_have_text(page.locator(part).text_content())


def test_markup_from_the_cluster_stays_text(visit, shown):
    page = visit(shown, "?view=pending")
    expect(page.locator(".pending tbody tr").first).to_contain_text(MARKUP)

    page.get_by_role("link", name="vision/sweep-8").click()
    expect(page.locator("#panel .lead")).to_contain_text(MARKUP)
    expect(page.locator("#panel")).to_contain_text("What would place it")
    page.get_by_role("link", name="Decisions").click()
    expect(page.locator(".feed")).to_contain_text(MARKUP)
    assert page.locator(".middle img, b:text('bold')").count() == 0

    page.goto(f"{shown.url}?node=odd")
    expect(page.locator("#panel")).to_contain_text(f"{MARKUP}:NoSchedule")
    assert (page.locator(".middle img").count(), page.title()) == (0, "Cluster · Headrace")


def test_the_pointer_reads_the_map_and_the_charts(visit, shown, told):
    page = visit(shown)

    page.locator(".map").hover(position={"x": 40, "y": 60})
    expect(page.get_by_role("tooltip")).to_contain_text("vision/sweep-0")
    page.locator(".map").click(position={"x": 40, "y": 60})
    expect(page.locator("#panel")).to_contain_text("Why it was placed there")
    page.get_by_role("button", name="research").click()
    eventually(lambda: queues_on_the_map(page) == {RESEARCH})

    page.get_by_role("link", name="Allocation").click()
    chart = page.get_by_role("img", name="GPUs allocated to each queue")
    chart.click()
    shows_offset(page, told.borrowed)


def test_the_keyboard_reaches_everything(visit, shown, told):
    page = visit(shown, color_scheme="dark")
    press, panel = page.keyboard.press, page.locator("#panel")
    decisions = [at for at, message in enumerate(told.sim.log) if message.type == "Decision"]
    earlier = [at for at in decisions if at < told.settled]

    for key in ("[", "[", "[", "]"):
        press(key)
    eventually(lambda: page.evaluate("history.length") == 6)
    shows_offset(page, earlier[-2])

    press("g")
    page.keyboard.type("2026-01-05 00:15\n")
    shows_offset(page, told.borrowed)

    for key in ("Escape", "m", "ArrowRight"):
        press(key)
    expect(page.locator(".map [role=status]")).to_have_text("n2: 8 of 8 GPUs in use · A100")
    press("Enter")
    expect(panel).to_contain_text("vision/sweep-4")
    for key in ("Tab", "Tab", "Enter"):
        press(key)
    expect(panel).to_contain_text("Why it was placed there")
    press("Escape")
    expect(page.locator(".map")).to_be_focused()

    for key in ("l", "e"):
        press(key)
    page.keyboard.type("research/tune\n")
    expect(panel.get_by_role("row", name="research/tune-1 Bound")).to_be_visible()

    press("4")
    expect(page.locator(".pending tbody tr")).to_have_count(3)
    press("/")
    page.keyboard.type("sweep-8")
    expect(page.locator(".pending tbody tr")).to_have_count(1)

    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    for key in ("Escape", "t", "?"):
        press(key)
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_the_panel_never_asks_for_a_new_name_at_an_old_moment(visit, shown, told):
    page, asked = visit(shown, script=NEVER_SLOW), []
    page.on("request", lambda call: "api/explain" in call.url and asked.append(call.url))
    old = Delay(page, f"api/nodes?at={told.borrowed}")
    enter(page, "g", told.borrowed)
    old.wait()
    page.keyboard.press("l")
    enter(page, "e", "research/tune")

    old.release()

    expect(page.locator("#panel")).to_contain_text("research/tune-1")
    assert {dict(parse_qsl(urlsplit(url).query))["at"] for url in asked} == {str(told.settled)}


def test_an_error_is_not_shown_under_a_later_address(visit, shown, faults):
    page = visit(shown, "?node=n1")
    expect(page.locator("#panel")).to_contain_text("vision/sweep-0")
    old = Delay(page, "api/state?at=9999")
    enter(page, "g", 9999)
    old.wait()
    new = Delay(page, "api/state")
    page.keyboard.press("l")

    old.release()

    assert "no offset" not in page.locator("body").text_content()
    assert page.locator("main").get_attribute("aria-busy") == "true"
    new.release()
    is_loaded(page)
    faults.expected.append("status of 400.*at=9999")


@pytest.mark.parametrize(("key", "text"), [("e", "vision/sweep-0"), ("g", "2026-01-05 00:30")])
def test_the_panel_drops_the_error_of_an_earlier_name_or_moment(
    visit, shown, told, faults, key, text
):
    page = visit(shown, f"?at={told.borrowed}")
    old = Delay(page, f"name=research%2Ftune&at={told.borrowed}")
    enter(page, "e", "research/tune")
    old.wait()
    new = Delay(page, "api/state")
    enter(page, key, text)

    old.release()

    assert "Not found" not in page.locator("#panel").text_content()
    new.release()
    expect(page.locator("#panel")).to_contain_text("Timeline")
    faults.expected.append("status of 404.*research%2Ftune")


def test_a_late_explanation_does_not_cover_the_error_of_a_later_moment(visit, shown, faults):
    page = visit(shown)
    old = Delay(page, "api/explain")
    enter(page, "e", "vision/sweep-0")
    old.wait()
    enter(page, "g", 9999)
    expect(page.locator("#panel")).to_contain_text("there is no offset 9999")

    old.release()

    assert "there is no offset 9999" in page.locator("#panel").text_content()
    faults.expected.append("status of 400.*at=9999")


def test_late_steps_do_not_undo_a_later_move(visit, shown, told):
    page = visit(shown, f"?at={told.reclaimed}")
    old = Delay(page, "api/step")
    for key in ("[", "["):
        page.keyboard.press(key)
    old.wait()
    page.keyboard.press("l")

    old.release()

    shows_offset(page, told.settled)
    assert address(page) == {}


def test_a_pause_just_after_going_live_is_at_the_end(visit, shown, told):
    page = visit(shown, f"?at={told.borrowed}")
    expect(page.locator("#slider")).to_be_enabled()
    Delay(page, "api/state")

    for key in ("l", "l"):
        page.keyboard.press(key)

    assert address(page) == {"at": str(told.settled)}


def test_an_answer_that_comes_during_a_click_does_not_take_the_link_away(visit, shown):
    page = visit(shown, "?view=pending")
    news = Delay(page, "api/pending")
    page.get_by_role("searchbox", name="Search jobs").fill("sweep")
    page.get_by_role("link", name="vision/sweep-8").hover()

    page.mouse.down()
    news.release()
    page.mouse.up()

    assert address(page)["pod"] == "vision/sweep-8"


def test_live_mode_follows_a_log_from_empty_and_through_an_outage(visit, serve, faults):
    sim, served = story().sim, serve()
    page = visit(served)
    expect(page.locator("#notice")).to_contain_text("The log is empty")

    served.record(sim.log)
    shows_offset(page, paused := len(sim.log) - 1)
    page.get_by_role("button", name="Live").click()
    served.record(submit(sim, "vision/late"))
    expect(page.locator("#offset")).to_have_text(f"Offset {paused} of {len(sim.log) - 1}")
    expect(page.locator(".latest")).not_to_contain_text("vision/late")
    page.get_by_role("button", name="Live").click()
    expect(page.locator(".latest")).to_contain_text("vision/late")

    served.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    served.record(submit(sim, "vision/meanwhile"))
    served.start()
    expect(page.locator(".latest")).to_contain_text("vision/meanwhile")
    expect(page.get_by_role("alert")).to_be_hidden()
    faults.expected.append("net::ERR_")


def test_a_preview_stands_in_while_a_moment_is_slow_to_come(visit, serve, told, monkeypatch):
    monkeypatch.setattr("headrace.web.indexer.SAMPLES_PER_PREVIEW", told.borrowed)
    page = visit(serve(told.sim.log).indexed())
    wanted = told.borrowed + 1
    expect(page.locator("#slider")).to_be_enabled()
    slow = Delay(page, f"api/state?at={wanted}")

    page.locator("#slider").fill(str(wanted))

    expect(page.locator("#offset")).to_have_text(f"Offset {told.borrowed}, reading {wanted}…")
    assert queues_on_the_map(page) == {VISION}
    slow.release()
    expect(page.locator("#offset")).to_have_text(f"Offset {wanted} of {told.settled}")


def test_what_is_not_there_is_said_plainly(visit, serve, told, faults, tmp_path, monkeypatch):
    shown = serve(told.sim.log)
    page = visit(shown, "?pod=vision/sweap-1&q=nothing")
    expect(page.locator("#panel")).to_contain_text("Did you mean vision/sweep-1")
    expect(page.locator("#view")).to_contain_text("No node matches")

    page.goto(f"{shown.url}?at=9999&node=n1")
    expect(page.locator("#notice")).to_contain_text("there is no offset 9999")
    expect(page.locator("#panel")).to_contain_text("there is no offset 9999")
    page.locator("#slider").fill("0")
    expect(page.locator("#notice")).to_contain_text("No cluster has been recorded yet")

    space_snapshots(monkeypatch, 1)
    first = shown.run(trim_to(shown.log, tmp_path, SCENE_MS))
    page.reload()
    expect(page.locator("#notice")).to_contain_text("That part of the log is gone")
    page.get_by_role("link", name="Go to the start").click()
    shows_offset(page, first)
    faults.expected += ["status of 400", "status of 404", "status of 410"]


def test_the_last_of_5000_nodes_can_be_reached_behind_a_token(visit, serve):
    signed_in = {"username": "anyone", "password": "0123456789abcdef"}
    served = serve(crowd(5000), token=signed_in["password"])
    page = visit(served, "?zoom=medium", http_credentials=signed_in)

    for key in ("m", "End", "Enter"):
        page.keyboard.press(key)

    expect(page.locator("#panel-title")).to_have_text("n4999")
    assert (
        page.locator("canvas").bounding_box()["height"]
        < 900
        < page.locator(".map").evaluate("map => map.scrollTop")
    )
