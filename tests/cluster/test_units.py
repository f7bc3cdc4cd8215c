import pytest

from autoparallel.cluster.units import BANDWIDTH, FLOPS, SIZE, TIME, format_size
from autoparallel.errors import InputError


@pytest.mark.parametrize(
    ("quantity", "raw_value", "expected"),
    [
        (SIZE, "8GB", 8e9),
        (SIZE, "8 gb", 8e9),
        (SIZE, " 8\N{NO-BREAK SPACE}GiB ", 2**33),
        (SIZE, "8g", 2**33),
        (SIZE, "8Gi", 2**33),
        (SIZE, "1.5 MiB", 1.5 * 2**20),
        (SIZE, 8e9, 8e9),
        (BANDWIDTH, "25 GB/s", 25e9),
        (BANDWIDTH, "200 Gb/s", 25e9),
        (BANDWIDTH, "200Gbps", 25e9),
        (BANDWIDTH, "200 gbit/s", 25e9),
        (FLOPS, "312 TFLOPS", 312e12),
        (TIME, "5 \N{MICRO SIGN}s", 5e-6),
        (TIME, 0, 0),
    ],
)
def test_quantity_is_parsed(quantity, raw_value, expected):
    assert quantity.parse(raw_value, "it") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("quantity", "raw_value", "cause"),
    [
        (SIZE, "8", "needs a unit"),
        (SIZE, "8192", "needs a unit"),
        (TIME, 100, "needs a unit"),
        (SIZE, "0 GB", "more than 0"),
        *((SIZE, text, "cannot read") for text in ("-1GB", "1,5 GB", "8 GB/s", "", "nan", True, [8], "9" * 400 + "GB")),
        (BANDWIDTH, "200 gb/s", "bits or bytes"),
    ],
)
def test_invalid_quantity_is_rejected_with_its_key(quantity, raw_value, cause):
    with pytest.raises(InputError, match=cause) as error:
        quantity.parse(raw_value, "the key")
    assert "the key" in str(error.value)


@pytest.mark.parametrize("byte_count", [1, 1023, 1025, 7_361_001, 2**30 - 1, 2**33, 3.3e12])
def test_formatted_size_is_rounded_up(byte_count):
    assert byte_count <= SIZE.parse(format_size(byte_count), "it") <= 1.01 * byte_count
