"""What `estimate` returns."""

from __future__ import annotations

import functools

from gpumodel.analysis.answer import Answer, estimate_text, verdict
from gpumodel.analysis.answer_html import answer_html
from gpumodel.analysis.explain import explanation
from gpumodel.jobs.job_text import job_notes


class Estimate(Answer):
    """One optimizer step. Results are plain numbers, or arrays if a setting was one."""

    @functools.cached_property
    def verdict(self) -> str:
        """What limits the step, and the changes that would help most."""
        return verdict(self)

    @functools.cached_property
    def notes(self) -> list[str]:
        """What makes the range wide, what was assumed, and any warnings."""
        return [*map(str, self.typed_notes), *job_notes(self.scenario)]

    def explain(self) -> str:
        """Each formula with its numbers put in."""
        self._one_point()
        return explanation(self.step, self.to_dict())

    def _repr_html_(self) -> str | None:
        """In a notebook: the verdict, the time bar, the memory bar and the notes."""
        return None if self._is_grid else answer_html(self)

    def __repr__(self) -> str:
        return f"Estimate of {self.step_time_s.size} scenarios" if self._is_grid else estimate_text(self)
