"""Builds HTML, escaping every plain string."""

import html

from lightning_distinit.doctor.wording import printable


class Markup(str):
    """HTML that ``tag`` has built, which needs no further escaping."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """One element. Write ``class_`` for the attribute ``class``, and ``aria_label`` for ``aria-label``."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"' for key, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{settings}>{inside}</{name}>")


def _escaped(text: str) -> str:
    return html.escape(printable(text))
