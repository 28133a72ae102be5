import pytest

from plait.cli.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("12B", 12),
        ("4M", 4 << 20),
        ("4mb", 4 << 20),
        ("256KiB", 256 << 10),
        ("16 Ki", 16 << 10),
        ("1.5G", 3 << 29),
    ],
)
def test_a_size(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "M", "-4", "1.5", "4X", "4MM", "1e6", "4iB"])
def test_not_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)
