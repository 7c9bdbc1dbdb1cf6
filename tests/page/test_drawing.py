"""Drawing on the page, with the tiny BAGEL; and a server that wants a key."""

from playwright.sync_api import expect

from tests.page.script import MODEL, Script
from tests.server.test_drawing import opened

WATCH_PREVIEWS = """() => {
  window.previews = new Set();
  const note = () => previews.add(document.querySelector("img[alt^='A preview']")?.src);
  new MutationObserver(note).observe(document.body, { subtree: true, attributes: true });
}"""


def test_it_plans_draws_edits_and_stops(shared, visit, painter):
    page, bodies = visit.open(painter.url).page, []
    page.on("request", lambda request: "/v1/images/" in request.url and bodies.append(request.post_data_json))
    page.evaluate(WATCH_PREVIEWS)

    def set_steps(count):
        visit.button("Settings").click()
        page.get_by_label("Picture size").select_option("128x128")
        page.get_by_label("Drawing steps").fill(str(count))
        visit.button("Settings").click()

    set_steps(7)
    visit.button("Draw").click()
    visit.button("Plan first").click()
    visit.write(prompt := "A small boat beside a black garden")
    url = page.get_by_role("link", name="Save").get_attribute("href")
    assert opened(url).size == (128, 128) and page.get_by_alt_text(prompt).get_attribute("src") == url
    assert page.evaluate("[...previews].filter(Boolean).length") > 0
    expect(visit.answers.first.locator("details")).to_contain_text("swim warm fish")

    visit.button("Plan first").click()
    visit.button("Edit").click()
    set_steps(200)
    visit.write("Make it blue")
    expect(visit.answers.nth(1)).to_contain_text("of 199")
    visit.button("Stop").click()
    expect(visit.answers.nth(1)).to_contain_text("Stopped.")
    assert (bodies[1]["images"], bodies[1]["think"]) == ([{"image_url": url}], False)

    visit.button("Draw").click()
    visit.write("Where is the tall cat of the road?")
    assert visit.answer(2) == "is show into picture owl glass"


def test_it_asks_for_a_key_until_one_is_taken(visit, painter):
    script = Script(visit)

    def guarded(reply):
        def answer(route):
            is_right = route.request.headers.get("authorization") == "Bearer s/e=cret"
            route.fulfill(json=reply) if is_right else route.fulfill(status=401, json={})

        return answer

    visit.page.route("**/page/model", guarded(MODEL))
    visit.page.route("**/client_secrets", guarded({"value": "ek_1"}))
    visit.page.goto(painter.url)
    for key in ("wrong", "s/e=cret"):
        expect(visit.page.get_by_text("refused that key")).to_be_visible(visible=key != "wrong")
        visit.page.get_by_label("API key").fill(key)
        visit.button("Connect").click()
    expect(visit.state).to_have_text("Ready")
    assert script.sockets[0].protocols == ["realtime", "openai-insecure-api-key.ek_1"]
    visit.open(painter.url)  # The tab remembers.
