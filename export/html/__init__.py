"""The report as one page that needs no network."""

from export.html.page import to_html

__all__ = ["to_html"]
