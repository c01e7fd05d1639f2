"""The drafter's window, and how long a conversation it lets a run train on.

A row holds only the window before each anchor. So a drafter with a layer that attends to everything
can be trained only on conversations that fit a row.
"""

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.rows.pieces import can_cut_pieces
from ds_dflash.data.rows.window import NEEDS_WINDOW, WindowRule, auto_windows
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.target.model import Target
from ds_dflash.training.default_shape import drafter_shape, inherits_window


def window_rule(config: RunConfig, target: Target, saved: DrafterShape | None) -> WindowRule:
    """Say how the data is to be cut for this run's drafter. ``saved`` is a stopped run's."""
    drafter = config.drafter
    shape = drafter_shape(config, target.facts)
    if saved:
        shape = with_saved_window(config, shape, saved)
    row_tokens = config.data.row_tokens
    block_size = shape.block_size
    own = shape.sliding_window if _suits_pieces(shape, row_tokens) else None
    # A warm start computes what its drafter did, unless that would cut conversations.
    inherits = inherits_window(drafter)
    if drafter.sliding_window != "auto" or saved or (inherits and own):
        return WindowRule(block_size, own, "never", takes_chains=own is not None)
    widest = with_auto_window(config, shape, auto_windows(block_size, row_tokens)[-1])
    takes_chains = _suits_pieces(widest, row_tokens)
    return WindowRule(block_size, None, "for chains" if inherits else "always", takes_chains)


def with_saved_window(config: RunConfig, shape: DrafterShape, saved: DrafterShape) -> DrafterShape:
    """Give the shape the window that a stopped run began with, if the config leaves it open."""
    if config.drafter.sliding_window != "auto":
        return shape
    kept: dict[str, object] = {"sliding_window": saved.sliding_window}
    if config.drafter.sliding_layers is None and saved.num_layers == shape.num_layers:
        kept["sliding_layers"] = saved.sliding_layers
    return shape.model_copy(update=kept)


def with_auto_window(config: RunConfig, shape: DrafterShape, window: int) -> DrafterShape:
    """Give the shape the window that the data has decided."""
    layers = config.drafter.sliding_layers
    if layers is None:
        layers = tuple(range(shape.num_layers))
    return shape.model_copy(update={"sliding_window": window, "sliding_layers": layers})


def context_tokens(config: RunConfig, target: Target, rule: WindowRule, begun: int | None) -> int:
    """The default of ``data.context_tokens``. Raises ``UserError`` if the given one cannot hold.

    ``begun`` is the value that a stopped run began with, and may keep.
    """
    row_tokens = config.data.row_tokens
    given = config.data.context_tokens
    limit = target.max_context_tokens(served=True) or target.facts.max_positions
    if given and given > limit and given != begun:
        raise UserError(
            f"data.context_tokens is {given:,}, but the target's config allows {limit:,} tokens. "
            "Remove the key."
        )
    if rule.takes_chains:
        return limit
    # Data that exists is refused only if it has long conversations. Responses cost too much.
    if given and given > row_tokens and config.unanswered:
        raise UserError(NEEDS_WINDOW)
    return min(limit, row_tokens)


def _suits_pieces(shape: DrafterShape, row_tokens: int) -> bool:
    window = shape.sliding_window
    if window is None or not set(shape.sliding_layers).issuperset(range(shape.num_layers)):
        return False
    return can_cut_pieces(row_tokens, window, shape.block_size)
