"""Self-contained HTML reports: one frame and style, with plots and pictures inside the page."""

import base64
import io
from typing import Any

import leather
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

COLOURS = ["#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#a6761d", "#666666", "#e6ab02"]


def render(package: str, template: str, **values: Any) -> bytes:
    """Fill a template that lies in `package` and extends `page.html`. All text is escaped."""
    loader = ChoiceLoader([PackageLoader(name, "") for name in (package, __name__)])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(**values).encode(errors="backslashreplace")


def new_plot(title: str, x: str, y: str | None = None) -> leather.Chart:
    chart = leather.Chart(title)
    chart.add_x_axis(name=x)
    chart.add_y_axis(name=y)
    return chart


def embed_plot(chart: leather.Chart, width: int = 390, height: int = 360) -> dict[str, str]:
    chart.to_svg(file := io.StringIO(), width, height)
    return {"title": chart._title, "source": data_uri(file.getvalue().encode(), "image/svg+xml")}


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
