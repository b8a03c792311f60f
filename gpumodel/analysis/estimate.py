"""What `estimate` returns."""

from __future__ import annotations

import functools

from gpumodel.analysis.answer import Answer, estimate_text, verdict
from gpumodel.analysis.answer_html import answer_html
from gpumodel.analysis.corrections import corrections_of, textbook_of
from gpumodel.analysis.explain import explanation
from gpumodel.jobs.notes import job_notes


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

    @property
    def textbook_s(self) -> float:
        """The step's time by the one-page model of gpumodel.textbook."""
        self._one_point()
        return textbook_of(self.step).step_s

    @property
    def corrections(self) -> dict[str, float]:
        """What the textbook leaves out, as named seconds that add up from `textbook_s` to `step_time_s`."""
        self._one_point()
        return {one.name: one.seconds for one in corrections_of(self.step).all()}

    def explain(self) -> str:
        """The textbook's formulas with their numbers put in, the corrections, and where each number comes from."""
        self._one_point()
        return explanation(self.scenario, self.step)

    def _repr_html_(self) -> str | None:
        """In a notebook: the verdict, the time bar, the memory bar and the notes."""
        return None if self._is_grid else answer_html(self)

    def __repr__(self) -> str:
        return f"Estimate of {self.step_time_s.size} scenarios" if self._is_grid else estimate_text(self)
