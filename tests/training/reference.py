"""Training in single-process torch, with the options of `graphshard.train`."""

import copy

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch.nn import functional

OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "adagrad": torch.optim.Adagrad}


def forward(module, batch):
    inputs = {name: torch.as_tensor(array) for name, array in batch.items() if name != "labels"}
    result = module(**inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def summed_loss(module, batch, loss):
    """The sum of the loss's terms, and their number."""
    y, labels = forward(module, batch), torch.as_tensor(batch["labels"])
    if loss == "mse":
        return functional.mse_loss(y, labels, reduction="sum"), labels.numel()
    if loss == "causal-lm":
        y, labels = y[:, :-1], labels[:, 1:]
    total = functional.cross_entropy(y.flatten(0, -2), labels.flatten().long(), reduction="sum")
    return total, int((labels != -100).sum())


def train_in_torch(
    module,
    batches,
    *,
    loss="cross-entropy",
    optimizer="adamw",
    accumulate=1,
    clip_norm=None,
    scheduler=None,
    **tuning,
):
    """A trained copy of `module`, and each step's loss and gradient norm."""
    module = copy.deepcopy(module).train()
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    stepper = OPTIMIZERS[optimizer](weights, **tuning)
    scheduler = scheduler and scheduler(stepper)
    history = []
    for batch in batches:
        cuts = np.array_split(np.arange(len(batch["labels"])), accumulate)
        parts = [{name: array[cut] for name, array in batch.items()} for cut in cuts if len(cut)]
        sums, counts = zip(*(summed_loss(module, part, loss) for part in parts), strict=True)
        mean = sum(sums) / sum(counts)
        stepper.zero_grad()
        mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, clip_norm or np.inf)
        stepper.step()
        if scheduler:
            scheduler.step()
        history.append((mean.item(), norm.item()))
    return module.eval(), np.array(history)


def curve(history):
    return np.array([(line["loss"], line["grad_norm"]) for line in history])


def weights_of(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def assert_agrees(path, module, batch, tolerance=1e-3):
    """Stock onnxruntime on the model at `path` gives what `module` does."""
    onnx.checker.check_model(path, full_check=True)
    session = ort.InferenceSession(path)
    found = session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})[0]
    with torch.no_grad():
        expected = forward(module, batch).numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
