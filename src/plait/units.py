"""Quantities as people read them."""


def _scaled(value: float, units: tuple[str, ...], step: int) -> str:
    for unit in units[:-1]:
        if abs(value) < min(step, 999.95):
            return f"{value:.4g} {unit}"
        value /= step
    return f"{value:.4g} {units[-1]}"


def bytes_text(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def seconds_text(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"), 1000)


def bandwidth_text(bytes_a_second: float) -> str:
    return _scaled(bytes_a_second, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"), 1000)
