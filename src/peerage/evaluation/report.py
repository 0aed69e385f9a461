"""The self-contained HTML page of `peerage inspect --html`."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from matplotlib.figure import Figure

from peerage.evaluation.contributions import TokenSummary
from peerage.evaluation.inspection import Inspection


def render_report(
    title: str,
    inspection: Inspection,
    figures: Mapping[str, Figure],
    prompts: Sequence[Sequence[TokenSummary]],
) -> str:
    """Return the page. The keys of `figures` are their captions, and all text is HTML-escaped."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files("peerage.evaluation").joinpath("report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        evaluation=inspection.evaluation,
        layers=inspection.experts,
        images={caption: _to_data_url(figure) for caption, figure in figures.items()},
        prompts=prompts,
    )


def _to_data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", transparent=True)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
