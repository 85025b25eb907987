import datetime

import pytest

from slabwatch.units import format_size, format_time, parse_size, parse_time

TIMES = {
    90: [
        90,
        90.0,
        "90",
        "90s",
        " 90 S\r\n",
        "90\xa0sec",
        "1.5m",
        "1m30s",
        "1 min 30 seconds",
        "+9e1",
        "0:01:30",
    ],
    5400: ["1.5h", "1h30m", "1H 30M", "90 Minutes", "01:30:00", "5_400", datetime.timedelta(minutes=90)],
    0.5: [".5", "500ms", "0.5 s"],
    172800: ["2d", "2 days", "48:00:00"],
}
SIZES = {
    2 << 30: [2 << 30, "2GiB", "2 gib", "2G", "2g", "2Gi", " 2048 MiB ", "2_147_483_648"],
    500_000_000: [5e8, "500 mb", "500MB", "0.5GB", "5e8", "500000000 bytes"],
    2**60 + 1: [str(2**60 + 1)],
}
NEITHER = ["", " ", "-1", "1,5", "1,000", "1 000", "1.2.3", "nan", "inf", "1e999", "ten", -1, float("nan")]


def test_times_as_people_type_them():
    for seconds, spellings in TIMES.items():
        assert [parse_time(each) for each in spellings] == [seconds] * len(spellings)


def test_sizes_as_people_type_them():
    for size, spellings in SIZES.items():
        assert [parse_size(each) for each in spellings] == [size] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (parse_time, ["1h30", "1:30", "5 GB", "2 months", "m", "1.2.3s"]),
        (parse_size, ["10s", "1G 1M", "50%"]),
    ],
)
def test_what_is_unclear_is_refused_by_name(parse, values):
    for value in (*values, *NEITHER):
        with pytest.raises(ValueError, match=r"^limit "):
            parse(value, "limit")
    for value in (None, True, [1], b"1"):
        with pytest.raises(TypeError, match=r"^limit "):
            parse(value, "limit")


def test_formats():
    assert [format_size(n) for n in (0, 1023, 1536, 2**20 - 1)] == ["0 B", "1023 B", "1.5 KiB", "1.0 MiB"]
    times = (0.25, 9.99, 59.7, 185, 7260, 187200)
    assert [format_time(s) for s in times] == ["0.25s", "10s", "1m00s", "3m05s", "2h01m", "2d04h"]
