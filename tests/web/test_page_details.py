"""What the page says of evictions, closed nodes and pools, and where it puts it, in a browser."""

import re
from functools import partial

import pytest
from playwright.sync_api import expect

from headrace.core.ledger.ledger import DEFAULT_POOL
from testbed import manifests, sharing
from testbed.agents.nos_mig import mig_node
from testbed.agents.nos_node import slice_pod
from testbed.controllers import start_pod, terminating
from testbed.headrace_run import headrace_run
from testbed.notices import node_of
from testbed.waiting import eventually
from tests.pipeline.test_pools import A100
from tests.web.browsing import address, enter, is_loaded, shows_offset
from tests.web.story import LONG_NAMES, crowd, troubles

# The texts of the map's last drawing.
RECORD_TEXTS = """const {fillText, scale} = CanvasRenderingContext2D.prototype;
Object.assign(CanvasRenderingContext2D.prototype, {
  scale(...all) { this.canvas.texts = []; scale.apply(this, all); },
  fillText(...all) { this.canvas.texts?.push(all[0]); fillText.apply(this, all); },
});"""
IS_IN_SIGHT = """element => {
  const {left, right, top, bottom} = element.getClientRects()[0];
  const middle = (top + bottom) / 2;
  return [left + 2, right - 2].every(x => element.contains(document.elementFromPoint(x, middle)));
}"""


@pytest.fixture(scope="module")
def told():
    return troubles()


def texts_on_the_map(page):
    return page.locator(".map canvas").evaluate("canvas => canvas.texts")


def fact(page, name):
    return page.locator(f"#panel dt:text-is('{name}') + dd")


def test_cards_that_nobody_can_have_are_not_called_free(visit, shown, told):
    page = visit(shown, "?node=down")
    notes = page.locator(".cards .note")

    expect(page.locator("#summary dd").first).to_have_text("12.14 of 18 · 67% 14 unschedulable")
    expect(notes).to_have_text(["Not ready"] * 2)
    expect(fact(page, "Free")).to_have_text("0 of 2 cards")

    page.goto(f"{shown.url}?node=spare&only=free")
    expect(notes).to_have_text(["Reserved by firmware"] * 2)
    expect(page.locator(".tally")).to_have_text("1 of 8")

    page.goto(f"{shown.url}?node=big&at={told.held}")
    expect(notes).to_have_text(["Held"] + ["100% in use"] * 11)
    expect(fact(page, "Free")).to_have_text("0 of 12 cards")
    on_card = page.locator(".cards > li").nth(1).locator(".users li")
    expect(on_card).to_have_text(["research/first-0 Nominated", re.compile(r"train-\d+ Leaving")])

    page.goto(f"{shown.url}?node=mig")
    expect(fact(page, "Free")).to_have_text("1 of 2 cards, and 0.86 GPUs in parts of others")
    expect(page.locator(".users")).to_have_text("audio/small-0 1g.10gb")


def test_a_leaving_pod_keeps_its_name_on_its_card(visit, shown, told):
    page = visit(shown, f"?at={told.held}", RECORD_TEXTS, viewport={"width": 560, "height": 900})

    eventually(lambda: texts_on_the_map(page).count("leaving") == 11)

    texts = texts_on_the_map(page)
    assert (sum(text.startswith("train-") for text in texts), texts.count("first-0")) == (11, 1)


@pytest.mark.parametrize("zoom", ["large", "medium"])
def test_long_names_keep_what_tells_them_apart(visit, shown, zoom):
    page = visit(shown, f"?q=gke&zoom={zoom}", RECORD_TEXTS)

    names = {text for text in texts_on_the_map(page) if "…" in text}

    assert len(names) == len(LONG_NAMES)


def test_an_old_eviction_is_explained_as_of_then_and_listed_in_full(visit, shown, told):
    page = visit(shown, "?view=decisions&kind=evict")
    old, panel = page.locator(".feed tbody tr").last, page.locator("#panel")
    victims = old.get_by_role("link", name="vision/train-")
    expect(victims).to_have_count(8)

    old.get_by_role("link", name="more steps").click()
    expect(victims).to_have_count(12)
    victims.last.click()

    expect(fact(page, "For")).to_have_text("research/first-0")
    others = fact(page, "With it went").get_by_role("link")
    expect(others).to_have_count(6)
    panel.get_by_text("and 5 more").click()
    expect(others).to_have_count(11)
    panel.get_by_role("link", name="Show what came after").click()
    expect(fact(page, "For")).to_have_text("research/second-0")


def test_a_search_for_a_number_leaves_out_longer_ones(visit, shown):
    page = visit(shown, "?view=decisions&kind=bind&q=train-1")
    found = page.locator(".feed .step a")
    expect(found).to_have_text(["vision/train-1"] * 2)

    page.get_by_role("searchbox", name="Search pods").fill("train-1*")

    expect(found).to_have_count(6)


def test_a_repartition_names_the_cards_that_change_and_what_they_were(visit, shown):
    page = visit(shown, "?view=decisions&kind=partition")

    said = re.compile(r"^mig Repartition card 0 from 1 x 7g\.80gb to [^;]*1g\.10gb[^;]*$")
    expect(page.locator(".feed .step")).to_have_text(said)


def test_a_deleted_pod_is_found_in_any_case_and_is_not_said_to_wait(visit, shown):
    page = visit(shown)

    enter(page, "e", "Vision/GONE-0")

    expect(page.locator("#panel h3").first).to_contain_text("when it was deleted")
    assert not re.search("waits|Position|Starts", page.locator("#panel").text_content())


def test_the_side_list_the_marks_and_typed_times_lead_to_their_moments(visit, shown, told):
    page = visit(shown)
    marks = page.get_by_role("link", name="12 pods evicted")
    expect(marks).to_have_count(2)

    marks.last.click()
    shows_offset(page, told.evicted_again)
    page.locator(".latest li", has_text="Bind").first.get_by_title("Go to this moment").click()
    expect(page.locator("#time")).to_have_text("2026-01-05 00:50:00 UTC")

    for text, time in {
        "2026-01-05": "00:00",
        "2026-01-05 00:20:00 UTC": "00:20",
        "00:30:00": "00:30",
        "20m": "01:10",
    }.items():
        enter(page, "g", text)
        expect(page.locator("#time")).to_have_text(f"2026-01-05 {time}:00 UTC")


def test_totals_policies_reservations_and_forecasts_are_shown(visit, shown):
    page = visit(shown, "?view=allocation")
    expect(page.get_by_role("row", name="vision")).to_contain_text("9.83")
    expect(page.locator(".peak")).to_contain_text("Peak: 12")

    page.keyboard.press("2")
    research = page.locator(".tree").get_by_role("row", name="research")
    expect(research).to_contain_text("A100: 12 in use, quota 24")
    expect(research).to_contain_text("of 500 GPU-hours, until 2026-02-01")
    expect(page.get_by_role("row", name="vision")).to_contain_text("Paused")

    page.keyboard.press("4")
    expect(page.get_by_role("row", name="firmware Active")).to_contain_text("Maintenance")
    expect(page.get_by_role("row", name="hurry Waiting")).to_contain_text("research/late-0")
    expect(page.locator(".pending")).to_contain_text("In 30 min20 min to 50 min, 80% likely")


@pytest.mark.parametrize("width", [800, 1280])
def test_the_panel_covers_neither_what_opened_it_nor_a_reason(visit, shown, width):
    page = visit(shown, "?view=pending", viewport={"width": width, "height": 900})
    link = page.locator(".pending").get_by_role("link", name="research/late-0")

    link.click()

    expect(page.locator("#panel")).to_contain_text("Why it waits")
    is_loaded(page)
    assert link.evaluate(IS_IN_SIGHT)
    assert page.locator(".pending").evaluate("list => list.scrollWidth <= list.clientWidth")
    main, panel = (page.locator(each).bounding_box() for each in ("main", "#panel"))
    assert main["x"] + main["width"] < panel["x"] + 1 or main["y"] + main["height"] < panel["y"] + 1


def test_a_panel_that_failed_tries_again(visit, shown, told, faults):
    page = visit(shown, f"?at={told.held}")
    busy = {"status": 429, "json": {"error": "too many requests are waiting."}}
    page.route("**/api/explain?*", lambda route: route.fulfill(**busy))

    enter(page, "e", "research/first-0")

    expect(page.locator("#panel")).to_contain_text("Trying again")
    page.unroute_all(behavior="wait")
    expect(page.locator("#panel")).to_contain_text("Timeline")
    faults.expected.append("status of 429")


def test_the_page_goes_on_with_a_log_that_takes_the_place_of_its_own(
    visit, serve, faults, monkeypatch
):
    monkeypatch.setattr("headrace.web.pools.REOPEN_S", 0.1)
    served = serve(crowd(2))
    page = visit(served, f"?at={len(crowd(2)) - 1}")
    expect(page.locator(".tally")).to_have_text("2")

    served.remove_file()
    expect(page.get_by_role("alert")).to_contain_text("there is no log at")
    served.write_anew(crowd(7))

    expect(page.locator(".tally")).to_have_text("7")
    expect(page.get_by_role("alert")).to_be_hidden()
    faults.expected.append("status of (503|400)")


def test_it_follows_a_running_scheduler_in_two_pools_on_kafka(
    visit, serve, faults, api, kubeconfig, kafka_url, tmp_path
):
    pools = [DEFAULT_POOL, "a100"]
    served = serve(address=kafka_url, pools=pools, all_pools=True)
    api.create(manifests.node("n1", gpus=2), manifests.node("fast", gpus=4, labels=A100))
    api.create(sharing.priority_class("urgent", 90), manifests.pod("old", gpus=2))
    options = "--pools", ",".join(pools)
    with (
        mig_node(api, "mig", {"7g.40gb": 1}),
        headrace_run(kafka_url, kubeconfig, tmp_path, options=options) as (scheduler,),
    ):
        scheduler.wait_until(partial(node_of, api, "old"), 240)
        page = visit(served, "?node=n1")
        gpus, users = page.locator("#summary dd").first, page.locator(".users")
        expect(users).to_have_text(["default/old"] * 2)
        start_pod(api, "old")

        api.create(manifests.pod("new", gpus=2, priorityClassName="urgent"))
        expect(users.first).to_have_text("default/new Nominateddefault/old Leaving")
        expect(page.get_by_role("link", name="1 pod evicted")).to_have_count(1)
        eventually(partial(terminating, api))
        api.delete("Pod", "old")
        expect(users).to_have_text(["default/new"] * 2)

        eventually(partial(node_of, api, "new"))
        api.patch("Node", "n1", {"spec": {"unschedulable": True}})
        expect(gpus).to_have_text("2 of 3 · 67% 2 unschedulable")

        api.create(slice_pod("small", "mig-3g.20gb"))
        page.goto(f"{served.url}?view=decisions&kind=partition&node=mig")
        expect(page.locator(".feed")).to_contain_text("card 0 from 1 x 7g.40gb to")
        expect(users).to_have_text("default/small 3g.20gb")

        page.get_by_label("Node pool").select_option("a100")
        expect(gpus).to_have_text("0 of 4 · 0%")
        assert address(page) == {"view": "decisions", "pool": "a100"}
        enter(page, "e", "default/small")
        page.get_by_role("link", name="Look in pool default").click()
        expect(page.locator("#panel .status")).to_contain_text("on mig")
    faults.expected.append("status of 404")
