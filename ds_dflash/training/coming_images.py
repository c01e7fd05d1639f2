"""Guessing which images a target rank needs next, so that they are resized while it computes."""

from ds_dflash.distributed.routing import Item, Task
from ds_dflash.images.table import image_ids
from ds_dflash.training.dataset import Dataset


class ComingImages:
    """A rank's rows are mostly evenly spaced in the schedule. A wrong guess costs only time."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._last = Item(0)

    def after(self, task: Task) -> list[int]:
        """The ids of the images in the pass that is likely to follow this task's."""
        item = task.item
        spacing = item.number - self._last.number if item.held_out == self._last.held_out else 0
        self._last = item
        if task.chain is not None and task.forward is not None:
            rows = self._dataset.chain(task)
            is_last = task.forward + 1 == rows.chain.passes
            return [] if is_last else image_ids(rows.stored_pass(task.forward + 1).tokens)
        number = item.number + spacing
        if spacing <= 0 or (item.held_out and number >= len(self._dataset.held_out)):
            return []
        return image_ids(self._dataset.row(Item(number, item.held_out)).tokens)
