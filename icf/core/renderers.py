"""A registry through which results draw themselves without importing `icf.reporting`, a higher layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Renderer:
    plot: Callable[..., Any]
    to_html: Callable[[Any], str]


_renderers: dict[type, Renderer] = {}
_load_renderers: Callable[[], object] = object


def set_loader(loader: Callable[[], object]) -> None:
    """Set the function that registers the renderers on first use, so that `import icf` does not load matplotlib."""
    global _load_renderers
    _load_renderers = loader


def register_renderer(result_type: type, renderer: Renderer) -> None:
    _renderers[result_type] = renderer


def plot_result(result: object, *arguments: Any) -> Any:
    return _get_renderer(result).plot(result, *arguments)


def render_html(result: object) -> str:
    return _get_renderer(result).to_html(result)


def _get_renderer(result: object) -> Renderer:
    _load_renderers()
    return _renderers[type(result)]
