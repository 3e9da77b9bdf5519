"""The reliability diagram of the report."""

from trainctl.inference.mistakes.tallies import Bin

_SIDE = 300
_LEFT = 50
_TOP = 10


def calibration_plot(bins: list[Bin]) -> str:
    """Draw each bin's accuracy, with its interval, over its mean confidence, as SVG."""
    parts = []
    for tenth in range(0, 11, 2):
        tick = tenth / 10
        parts += [_line("grid", tick, 0, tick, 1), _line("grid", 0, tick, 1, tick)]
        parts.append(f'<text x="{_x(tick)}" y="{_y(0) + 16}" text-anchor="middle">{tick:.0%}</text>')
        parts.append(f'<text x="{_x(0) - 5}" y="{_y(tick) + 4}" text-anchor="end">{tick:.0%}</text>')
    parts.append(_line("ideal", 0, 0, 1, 1))
    for size, confidence, (accuracy, interval) in bins:
        low, high = interval or (accuracy, accuracy)
        title = f"{size:,} predictions with a mean confidence of {confidence:.0%}, of which {accuracy:.0%} are right"
        parts.append(_line("interval", confidence, low, confidence, high))
        parts.append(f'<circle cx="{_x(confidence)}" cy="{_y(accuracy)}" r="4"><title>{title}</title></circle>')
    parts.append(f'<text x="{_x(0.5)}" y="{_y(0) + 34}" text-anchor="middle">confidence</text>')
    parts.append(f'<text transform="translate(11 {_y(0.5)}) rotate(-90)" text-anchor="middle">right</text>')
    box = f"0 0 {_LEFT + _SIDE + 20} {_TOP + _SIDE + 40}"
    return f'<svg viewBox="{box}" role="img" aria-label="Accuracy by confidence">{"".join(parts)}</svg>'


def _x(share: float) -> float:
    return round(_LEFT + _SIDE * share, 1)


def _y(share: float) -> float:
    return round(_TOP + _SIDE * (1 - share), 1)


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{_x(x1)}" y1="{_y(y1)}" x2="{_x(x2)}" y2="{_y(y2)}"/>'
