import pytest

from autosplit import AutosplitError
from autosplit.common.units import GIB, MIB, format_size, parse_count, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("1.5GB", 1536 * MIB), (" 500 mib ", 500 * MIB), ("2", 2 * GIB), (".5g", 512 * MIB), ("0", 0), ("4096B", 4096)],
)
def test_sizes(text, size):
    assert parse_size(text, "--x") == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1,5GB", "10%", "1e9", "300"])
def test_bad_sizes(text):
    with pytest.raises(AutosplitError, match="--x"):
        parse_size(text, "--x")


@pytest.mark.parametrize(("text", "count"), [("8192", 8192), ("32K", 32768), ("1.5k", 1536), ("200,000", 200000)])
def test_counts(text, count):
    assert parse_count(text, "--x") == count


@pytest.mark.parametrize("text", ["0", "-5", "8.192", "8,19", "1.0001k", "lots", "9999m"])
def test_bad_counts(text):
    with pytest.raises(AutosplitError, match="--x"):
        parse_count(text, "--x")


def test_formatting():
    sizes = [245760, 23040, 312 * MIB, 15.63 * GIB, 5]
    assert [format_size(size) for size in sizes] == ["240 KiB", "22.5 KiB", "312 MiB", "15.6 GiB", "5 bytes"]
