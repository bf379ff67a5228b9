"""The data of the contrastive loss: an anchor, its positive and any hard negatives in each row."""

from collections.abc import Mapping

import numpy as np

from graphshard.errors import InputError
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.runtime.values import Array
from graphshard.sharding.size import Shape


def flatten_pairs(
    arrays: Mapping[str, Array], shapes: Mapping[str, Shape | None]
) -> tuple[dict[str, Array], Array]:
    """The batch that the encoder takes, and the labels: of each anchor, the row of its positive.

    `shapes` are those of the model's inputs.
    """
    batched = {name: array for name, array in arrays.items() if array.ndim}
    leading = next(iter(batched.values())).shape[:2]
    for name, array in batched.items():
        rank = len(shapes.get(name) or ()) + 1 if shapes.get(name) else max(array.ndim, 2)
        if array.ndim != rank or array.shape[:2] != leading or array.shape[1] < 2:
            raise InputError(
                f"{name!r} has shape {list(array.shape)} in a batch, but --loss contrastive takes "
                f"{rank} dimensions, [rows, k, ...] with one k for all inputs: an anchor, its "
                "positive, and any hard negatives"
            )
    rows, k = leading
    labels = np.full(rows * k, IGNORED_LABEL, np.int64)
    labels[::k] = np.arange(rows) * k + 1
    flat = {name: array.reshape(rows * k, *array.shape[2:]) for name, array in batched.items()}
    return {**arrays, **flat}, labels


def pad_alike(batches: list[dict[str, Array]], *, pools_by_mask: bool) -> list[dict[str, Array]]:
    """As one collator would have padded them all: on its side, and with its values.

    They stay as they are without a mask, or if none has padding and the side may matter.
    """
    masks = [name for name, a in batches[0].items() if "mask" in name.lower() and a.ndim == 3]
    if len(masks) != 1 or any(each[masks[0]].ndim != 3 for each in batches):
        return batches
    (mask,) = masks
    sample = next((each for each in batches if not each[mask].all()), None)
    if sample is None and not pools_by_mask:
        return batches
    on_left = sample is not None and not sample[mask][..., 0].all()
    longest = max(each[mask].shape[2] for each in batches)

    def pad(name: str, batch: dict[str, Array]) -> Array:
        if not all(each[name].shape[:3] == each[mask].shape for each in batches):
            return batch[name]
        filler = 0 if sample is None else sample[name][sample[mask] == 0].flat[0]
        widths, more = [(0, 0)] * batch[name].ndim, longest - batch[mask].shape[2]
        widths[2] = (more, 0) if on_left else (0, more)
        return np.pad(batch[name], widths, constant_values=filler)

    return [{name: pad(name, each) for name in each} for each in batches]
