"""Runs `autoparallel serve` on a free port of the loopback interface, for tests with OpenAI's client."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import psutil
import pydantic
from openai.types.shared import ErrorObject

from tests.support.launching import find_workers

TOKEN = "secret"


class Server:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().split()[-1]
        self.http = httpx2.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120, trust_env=False
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=TOKEN, max_retries=0, http_client=self.http)

    @property
    def workers(self):
        return list(find_workers(self.process.children(recursive=True)).values())

    def get_metric(self, name):
        match = re.search(rf"^autoparallel_{re.escape(name)} (.*)", self.http.get("/metrics").text, re.M)
        return float(match[1]) if match else 0

    @contextmanager
    def suspend_workers(self):
        workers = self.workers
        for worker in workers:
            worker.suspend()
        try:
            yield
        finally:
            for worker in workers:
                worker.resume()


@contextmanager
def start_server(directory, *options):
    program = Path(sys.executable).with_name("autoparallel")
    arguments = [program, "serve", directory, "--name", "m", "--port", "0", "--token", TOKEN, *options]
    with psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            with (server := Server(process)).http:
                yield server
        finally:
            process.terminate()
            errors = process.communicate(timeout=120)[1]
            print(errors, file=sys.stderr)
    assert process.returncode == 0 and "Traceback" not in errors


def validate_strictly(document, schema):
    """Return `document` as `schema`, a model that is generated from OpenAI's schema. Unknown keys are errors."""
    if isinstance(document, pydantic.BaseModel):  # the client builds its results without validation
        document = document.to_dict(warnings=False)
    return schema.model_validate(document, strict=True, extra="forbid")


def read_error(response, status):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    return validate_strictly(response.json()["error"], ErrorObject)
