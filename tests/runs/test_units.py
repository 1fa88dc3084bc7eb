import pytest

from jaxsgd.runs.units import parse_rate, parse_time


@pytest.mark.parametrize(
    "text",
    [
        *[
            "100Mbit",
            " 100 mbit/s",
            "100Mbps",
            "100mbps",
            "100 Mb/s",
            "100MBit/s",
            "0.1Gbit",
            "1e8bps",
        ],
        *["100000kbps", "12.5MB/s", "12.5 MBps", "12.5 megabytes per second", "100 Mbits/sec"],
    ],
)
def test_spellings_of_a_rate(text):
    assert parse_rate(text) == pytest.approx(1e8)


def test_binary_prefixes():
    assert parse_rate("1 MiB/s") == 8 * 2**20


@pytest.mark.parametrize(
    "text", ["100", "100M", "100mb", "100mb/s", "100MBPS", "0Mbit", "1,5Mbit", "-1Mbit", ""]
)
def test_an_ambiguous_rate_is_refused(text):
    with pytest.raises(ValueError, match="100Mbit"):
        parse_rate(text)


@pytest.mark.parametrize(
    "text", ["20ms", "20 MS", "0.02s", ".02 sec", "20 milliseconds", "20000us", "2e4 µs"]
)
def test_spellings_of_a_time(text):
    assert parse_time(text) == pytest.approx(0.02)


@pytest.mark.parametrize("text", ["20", "20m", "soon", "-1ms"])
def test_an_ambiguous_time_is_refused(text):
    with pytest.raises(ValueError, match="20ms"):
        parse_time(text)
