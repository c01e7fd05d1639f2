"""The order in which all ranks process rows. Each works it out, so no message announces a row."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

from ds_dflash.distributed.routing import Item, Routing, Task


@dataclass(frozen=True)
class Schedule:
    """The steps and evaluations that are left of a run, and the rows of each.

    Steps count from 1 to ``steps``; ``done`` of them were taken before this launch. The methods
    that take ``index`` and ``count`` give the rows for number ``index`` of ``count`` drafters.
    """

    done: int
    steps: int
    rows_per_step: int
    eval_rows: int
    eval_periods: tuple[int, ...]
    """A step is evaluated if it is a multiple of any of these, or the last."""
    evaluates_first: bool = False
    """Whether the held-out rows also come before the first of the remaining steps."""
    routing: Routing = Routing()  # noqa: RUF009 (it is a tuple)

    @property
    def remaining(self) -> range:
        return range(self.done + 1, self.steps + 1)

    def evaluates(self, step: int) -> bool:
        """Whether the held-out rows follow this step."""
        return self.eval_rows > 0 and (
            step == self.steps or any(step % period == 0 for period in self.eval_periods)
        )

    def training_items(self, step: int, index: int, count: int) -> list[Item]:
        """A step's rows whose number is ``index`` modulo ``count``."""
        start = (step - 1) * self.rows_per_step
        return [
            Item(number)
            for number in range(start + (index - start) % count, start + self.rows_per_step, count)
        ]

    def held_out_items(self, index: int, count: int) -> list[Item]:
        return [Item(number, held_out=True) for number in range(index, self.eval_rows, count)]

    def items(self, index: int, count: int) -> Iterator[Item]:
        """All that is left for a drafter."""
        return chain.from_iterable(items for _, items in self._intervals(index, count))

    def arrivals(self, index: int, count: int, pipelines: int) -> Iterator[Task]:
        """The same rows, each with the one of so many pipelines that sends it."""
        for item in self.items(index, count):
            yield Task(item, self.routing.pipeline(item, pipelines))

    def intervals(
        self, pipeline: int, pipelines: int
    ) -> Iterator[tuple[int | None, Iterator[Task]]]:
        """What is left for one of the pipelines, in intervals that end before each evaluation.

        Each interval but the first begins with held-out rows, and comes with the step that they
        evaluate. A chain that the evaluation has interrupted is computed from its start again.
        """
        for step, items in self._intervals(0, 1):
            own = (item for item in items if self.routing.pipeline(item, pipelines) == pipeline)
            yield step, self.routing.tasks(own, pipeline)

    def _intervals(self, index: int, count: int) -> Iterator[tuple[int | None, Iterator[Item]]]:
        cuts = [step for step in self.remaining if self.evaluates(step)]
        if self.evaluates_first:
            cuts.insert(0, self.done)

        def training(after: int, last: int) -> Iterator[Item]:
            return (
                item
                for step in range(after + 1, last + 1)
                for item in self.training_items(step, index, count)
            )

        yield None, training(self.done, min(cuts, default=self.steps))
        for step, last in pairwise([*cuts, self.steps]):
            yield step, chain(self.held_out_items(index, count), training(step, last))
