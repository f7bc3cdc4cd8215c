"""A minimal WebDriver BiDi client for the system's Firefox. Playwright sends commands that Firefox ESR lacks."""

import json
import re
import subprocess
from contextlib import closing, contextmanager
from itertools import count

import websocket

ENTER, ARROW_DOWN = "\ue007", "\ue015"  # WebDriver's key codes


@contextmanager
def launch_firefox(executable, profile_directory):
    (profile_directory / "user.js").write_text('user_pref("network.dns.disabled", true);')
    command = [executable, "--headless", "--profile", profile_directory, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"ws://\S+", line)))
            with closing(websocket.create_connection(f"{url}/session", suppress_origin=True)) as connection:
                yield FirefoxTab(connection)
        finally:
            process.terminate()


class FirefoxTab:
    """All input is real key and mouse events; scripts only read. `errors` collects the page's uncaught errors."""

    def __init__(self, connection):
        self._connection, self._command_ids, self.errors = connection, count(), []
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **parameters):
        self._connection.send(json.dumps({"id": next(self._command_ids), "method": method, "params": parameters}))
        while (message := json.loads(self._connection.recv()))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def evaluate(self, expression):
        """Return the JSON value of `expression` after the next frame has been drawn."""
        next_frame = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"
        script = f"{next_frame}.then(() => JSON.stringify({expression}))"
        response = self._send(
            "script.evaluate", expression=script, target={"context": self._context}, awaitPromise=True
        )
        assert response["type"] == "success", response
        return json.loads(response["result"]["value"])

    def get_texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)")

    def navigate(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def resize(self, width, height):
        self._send("browsingContext.setViewport", context=self._context, viewport={"width": width, "height": height})

    def click(self, selector):
        box = self.evaluate(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect()")
        move = {
            "type": "pointerMove",
            "x": round(box["x"] + box["width"] / 2),
            "y": round(box["y"] + box["height"] / 2),
        }
        self._perform("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def type_keys(self, keys):
        self._perform("key", [{"type": action, "value": key} for key in keys for action in ("keyDown", "keyUp")])

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._context, actions=[source])
