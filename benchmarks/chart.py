"""The manual's chart: bars for the build's and the loader's speeds, as SVG."""

from collections.abc import Sequence

from ratio import Ratio

_WIDTH, _LABELS, _LINE = 720, 110, 24


def draw(ratios: Sequence[Ratio], text_bytes: int) -> str:
    build, loader = {}, {}
    for ratio in ratios:
        suite, _, pair = ratio.what.partition(": ")
        values = dict(zip(pair.split(" / "), (ratio.top, ratio.bottom), strict=False))
        if suite == "Build" and "shardmill" in values:
            build |= {name: text_bytes / 1e6 / seconds for name, seconds in values.items()}
        if suite == "Loader, 0 workers" and "shardmill" in values:
            loader |= values
    shapes, top = [], 0
    for title, speeds in (
        ("Build, MB of text a second", build),
        ("Loader in one process, million tokens a second", loader),
    ):
        top += _LINE + 6
        shapes.append(f'<text x="10" y="{top}" font-weight="bold">{title}</text>')
        for name, speed in sorted(speeds.items(), key=lambda pair: -pair[1]):
            top += _LINE
            width = (_WIDTH - _LABELS - 70) * speed / max(speeds.values())
            colour = "#3b74c4" if name == "shardmill" else "#b0b0b0"
            shapes.append(f'<text x="10" y="{top}">{name}</text>')
            shapes.append(
                f'<rect x="{_LABELS}" y="{top - 14}" width="{width:.0f}" height="18" fill="{colour}"/>'
            )
            shapes.append(
                f'<text x="{_LABELS + width + 6:.0f}" y="{top}">{speed:,.{int(speed < 10)}f}</text>'
            )
    size = f'width="{_WIDTH}" height="{top + 16}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
