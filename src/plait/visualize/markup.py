"""Elements of HTML and SVG. Every name passes through here, and so stays text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from plait._util.text import visible

# For print. The page's style sheet overrides them by class.
INK, FAINT, PAPER, WASH, BUSY = "#1a1a1a", "#b4b9c0", "#ffffff", "#f0f2f5", "#0060a0"

# Okabe and Ito's colours for colour-blind readers, lightened to carry black text.
PALETTE = ("#7cc4ee", "#f0b541", "#4fc4a0", "#f3ea6a", "#dda0c2", "#ee8f55", "#8f9fe0", "#c4c4c4")


def clipped(text: str, length: int) -> str:
    """In the middle, since PCI addresses differ at their ends."""
    text, head = visible(text), length // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"


def tag(name: str, content: str | Iterable[Element] = (), /, **attributes: object) -> Element:
    """`stroke_width` is written `stroke-width`, and `class_` is `class`. None is left out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = f"{round(value, 2):g}" if isinstance(value, float) else visible(str(value))
            element.set(key.rstrip("_").replace("_", "-"), text)
    if isinstance(content, str):
        element.text = visible(content)
    else:
        element.extend(content)
    return element


def label(text: str, at: complex, size: float = 11, **attributes: object) -> Element:
    """Centred on the height of `at` by hand, since few converters know `dominant-baseline`."""
    return tag("text", text, x=at.real, y=at.imag + size * 0.35, font_size=size, **attributes)


def box(corner: complex, size: complex, **attributes: object) -> Element:
    return tag(
        "rect", x=corner.real, y=corner.imag, width=size.real, height=size.imag, **attributes
    )


def line(points: Iterable[complex], **attributes: object) -> Element:
    return tag("path", d="M" + "L".join(f"{p.real:.1f} {p.imag:.1f}" for p in points), **attributes)
