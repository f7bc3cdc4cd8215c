import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from tests.support.language_models import write_language_model

OPTIONS = ["--max-tokens", "12", "--seed", "3"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generate")
    ap.partition(write_language_model(directory / "source"), "1").save(directory / "output")
    return str(directory / "output")


def test_prompt_from_argument_or_stdin_gives_the_engines_text(output_directory):
    with ap.Engine(output_directory) as engine:
        chat = engine.generate([{"role": "user", "content": "hi"}], max_tokens=12, seed=3)
        continuation = engine.generate("hi", max_tokens=12, seed=3)
    result = CliRunner().invoke(command, ["generate", output_directory, "hi", *OPTIONS])
    assert result.stdout_bytes.decode() == f"{chat.text}\n"
    assert "tokens/s" in result.stderr
    result = CliRunner().invoke(command, ["generate", output_directory, "--raw", *OPTIONS], input="hi\n")
    assert result.stdout_bytes.decode() == f"{continuation.text}\n"


def test_chat_in_a_terminal_answers_each_line_until_end_of_input(output_directory):
    controller, terminal = pty.openpty()
    os.write(controller, b"one\n\ntwo\n\x04")
    arguments = [sys.executable, "-c", "from autoparallel.cli import main; main()", "generate", output_directory]
    result = subprocess.run([*arguments, *OPTIONS], stdin=terminal, capture_output=True, check=True)
    os.close(controller)
    os.close(terminal)
    assert result.stderr.count(b"token(s)") == 2


def test_invalid_option_is_rejected_before_the_model_is_read():
    result = CliRunner().invoke(command, ["generate", "missing", "hi", "--temperature", "-1"])
    assert result.exit_code == 2
    assert "temperature" in result.stderr
