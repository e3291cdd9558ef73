"""One SVG bar chart: llamaloom's speed against the fastest peer on each job."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape

from benchmarks.results import JobResult, Spread

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 720, 130, 190, 64, 30
_INK, _FAINT, _BAR = "#1f2328", "#59636e", "#4c8fd6"


def against_fastest_peer(job: JobResult) -> tuple[str, Spread] | None:
    """The peer that leaves llamaloom the smallest lead, and that lead."""
    leads = [(who, job.ratio(who)) for who in job.peers if not who.startswith("llamaloom")]
    return min(leads, key=lambda lead: lead[1].median, default=None)


def svg(results: Mapping[str, JobResult]) -> str:
    """Draw every throughput job that has a peer."""
    bars = [
        (name, *lead)
        for name, job in results.items()
        if name != "latency" and (lead := against_fastest_peer(job))
    ]
    scale = (_WIDTH - _LEFT - _RIGHT) / max([1.0, *(spread.high for _, _, spread in bars)])
    bottom = _TOP + _ROW * len(bars)
    title = "llamaloom's speed against the fastest peer"
    shapes = [
        f"<title>{title}</title>",
        # A background of its own keeps it legible on a dark page.
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        _text(16, 26, title, 'font-size="16" font-weight="600"'),
        _text(16, 46, "Median of paired runs; the thin line spans all of them", fill=_FAINT),
    ]
    for row, (name, peer, spread) in enumerate(bars):
        middle = _TOP + _ROW * row + _ROW // 2
        low, high = _LEFT + spread.low * scale, _LEFT + spread.high * scale
        shapes += [
            _text(_LEFT - 10, middle + 4, name, 'text-anchor="end"'),
            f'<rect x="{_LEFT}" y="{middle - 10}" width="{spread.median * scale:.1f}" '
            f'height="20" fill="{_BAR}"/>',
            f'<path d="M{low:.1f} {middle}H{high:.1f}" stroke="{_INK}"/>',
            _text(max(high, _LEFT + scale) + 8, middle + 4, f"{spread.median:.2f}x {peer}"),
        ]
    shapes += [
        f'<path d="M{_LEFT + scale:.1f} {_TOP}V{bottom}" stroke="{_INK}" stroke-dasharray="3"/>',
        _text(_LEFT + scale, bottom + 16, "same speed", 'text-anchor="middle"', fill=_FAINT),
    ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 30}" '
        f'width="{_WIDTH}" role="img" font-family="system-ui, sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>", ""])


def _text(x: float, y: float, words: str, style: str = "", *, fill: str = _INK) -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{fill}" {style}>{escape(words)}</text>'
