import pytest

from autoparallel.errors import InputError
from autoparallel.runtime.launch.hostfile import HostFile


def parse_hostfile(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    return HostFile.read(tmp_path / "hosts").lines


@pytest.mark.parametrize(
    "line", ["a:2", "a: 2", " a : 2\t# two", "a slots=2", "a\tslots = 2 max_slots=8", "a max-slots=2", "a:2 slots=2"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_supported_syntax(tmp_path, line, encoding):
    text = f"{line}\r\n\r\n# more\r\n10.0.0.1 user=me\r\na"
    assert parse_hostfile(tmp_path, text.encode(encoding)) == ("a:2", "10.0.0.1:1 user=me", "a:1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"a:x", "'x' is not a positive"),
        (b"a:0", "'0' is not a positive"),
        (b"a:", "'' is not a positive"),
        (b"a 2", "'2' is not one of slots="),
        (b"a gpus=2", "'gpus=2' is not one of"),
        (b"a:2 slots=3", "the rank count 2 conflicts with slots=3"),
        (b"a,b", "'a,b' is not a host name"),
    ],
)
def test_invalid_line_is_reported(tmp_path, line, message):
    with pytest.raises(InputError, match=f"Line 2 of the host file .*: {message}"):
        parse_hostfile(tmp_path, b"a\n" + line)


def test_file_without_hosts_is_rejected(tmp_path):
    with pytest.raises(InputError, match="lists no hosts"):
        parse_hostfile(tmp_path, b"# none\n")


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_other_encoding_is_rejected(tmp_path, encoding):
    with pytest.raises(InputError, match="is not UTF-8 text"):
        parse_hostfile(tmp_path, "a:2  # café".encode(encoding))
