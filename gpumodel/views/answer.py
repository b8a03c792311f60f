"""reports/answer.py under its earlier address."""

from gpumodel.reports.answer import MEMORY_PARTS, TIME_PARTS, answer_html, notes_html
from gpumodel.reports.estimate import rates

__all__ = ["MEMORY_PARTS", "TIME_PARTS", "answer_html", "notes_html", "rates"]
