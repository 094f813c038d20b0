"""Self-contained HTML reports: one frame and style, with plots and pictures inside the page."""

import base64
import io
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def render(package: str, template: str, **values: Any) -> bytes:
    """Fill a template that lies in `package` and extends `page.html`. All text is escaped."""
    loader = ChoiceLoader([PackageLoader(name, "") for name in (package, __name__)])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(**values).encode(errors="backslashreplace")


def new_plot(title: str, x: str, y: str, width: float = 4.4) -> Axes:
    axes = Figure(figsize=(width, 3.4), layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plain(text: str) -> str:
    """Text that Matplotlib will not read as mathematics, or hide from a legend."""
    return " " * text.startswith("_") + text.replace("$", r"\$")


def embed_plot(axes: Axes) -> dict[str, str]:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return {"title": axes.get_title(), "source": data_uri(file.getvalue(), "image/svg+xml")}


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
