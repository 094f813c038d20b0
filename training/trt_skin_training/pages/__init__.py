"""Self-contained HTML reports: one frame and style, with plots and pictures inside the page."""

import base64
import io
from typing import Any

import leather
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

COLOURS = ["#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#a6761d", "#666666", "#e6ab02"]

# leather's own are a typeface that only macOS has, and a grey that is hard to read.
vars(leather.theme).update(
    {f"{part}_font_family": "sans-serif" for part in ("title", "legend", "axis_title", "tick")},
    **dict.fromkeys(["title_color", "legend_color", "axis_title_color", "label_color"], "#1c2330"),
    tick_font_size=12,
    tick_color="#dfe3e8",
)


def render(package: str, template: str, **values: Any) -> bytes:
    """Fill a template that lies in `package` and extends `page.html`. All text is escaped."""
    loader = ChoiceLoader([PackageLoader(name, "") for name in (package, __name__)])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(**values).encode(errors="backslashreplace")


class _Line(leather.Line):
    def legend_to_svg(self, *_: object) -> list[Any]:
        return []


class _Dots(leather.Dots):
    def legend_to_svg(self, *_: object) -> list[Any]:
        return []


class Plot(leather.Chart):
    """`curve` and `dots` leave their legend to the page, since leather's runs off the picture."""

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self.title = title
        self.legend: list[tuple[str, str, str]] = []  # a name, its shape and its colour

    def curve(self, points: list[list[float]], colour: str, name: str = "") -> None:
        self.add_series(leather.Series(points), _Line(colour))
        if name:
            self.legend.append((name, "line", colour))

    def dots(self, points: list[list[float]], colour: str, name: str) -> None:
        self.add_series(leather.Series(points), _Dots(colour, 4.5))
        self.legend.append((name, "dot", colour))


def new_plot(title: str, x: str, y: str | None = None) -> Plot:
    chart = Plot(title)
    chart.add_x_axis(name=x)
    chart.add_y_axis(name=y)
    return chart


def embed_plot(chart: Plot, width: int = 390, height: int = 360) -> dict[str, str]:
    chart.to_svg(file := io.StringIO(), width, height)
    return {"title": chart.title, "source": data_uri(file.getvalue().encode(), "image/svg+xml")}


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
