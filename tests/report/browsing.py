"""The plan page in Chromium. All input is real key and mouse events; scripts only read."""

from autoparallel.report.page import render_page
from tests.support.plans import get_record

UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


class Tab:
    def __init__(self, browser_page, directory):
        self.page, self.file = browser_page, directory / "plan.html"
        self.press = browser_page.keyboard.press

    def open(self, parts):
        self.open_record(get_record(parts))

    def open_record(self, record, title="plan"):
        self.file.write_text(render_page(record, title), "utf-8")
        self.page.goto(self.file.as_uri())

    def go_to_fragment(self, fragment):
        self.page.goto(self.file.as_uri() + fragment)
        self.wait_for_frame()

    def wait_for_frame(self):
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})
        self.wait_for_frame()

    def click(self, selector, text=None):
        self.page.locator(selector, has_text=text).first.click()

    def search(self, query):
        self.click("#search")
        self.press("ControlOrMeta+a")
        self.page.keyboard.type(query)

    def get_texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def get_text(self, selector):
        (only,) = self.get_texts(selector)
        return only

    def evaluate_all(self, selector, expression):
        """Return the value of the JavaScript `expression` for each `element` that matches `selector`."""
        return self.page.eval_on_selector_all(selector, f"(all) => all.map((element) => {expression})")

    def get_visibility(self, selector):
        """Return, for each match, whether its top and bottom edges are in the window and not clipped or covered."""
        return self.evaluate_all(
            selector,
            """{ const box = element.getBoundingClientRect();
                 const at = (y) => document.elementFromPoint(box.left + box.width / 2, y);
                 return element.contains(at(box.top + 1)) && element.contains(at(box.bottom - 1)); }""",
        )

    def list_rows(self):
        """Expand all groups, and return each row's kind, its name, and the kinds of its enclosing groups."""
        self.resize(1280, 2400)
        self.click("#open-all")
        cells = "[+element.ariaLevel, ...['.kind', '.name'].map((cell) => element.querySelector(cell)?.textContent)]"
        ancestors, rows = [], []
        for level, kind, name in self.evaluate_all(".row", cells):
            ancestors[level - 1 :] = [kind]
            rows.append((kind, name, tuple(ancestors[:-1])))
        return rows

    @property
    def selected_name(self):
        return self.get_text("#details h2 code")

    @property
    def fragment(self):
        return self.page.evaluate("location.hash")

    @property
    def focus(self):
        return self.page.evaluate("document.activeElement.id || document.activeElement.textContent")


def parse_seconds(text):
    number, unit = text.split()
    return float(number) * UNITS[unit]
