"""A DDP user's script under a launcher: each rank brings its own rows."""

import json
import os
import sys
from pathlib import Path

import numpy as np

import graphshard

VOCABULARY = 23
# For each step, each of two ranks' rows and length.
SHAPES = [[(3, 7), (1, 7)], [(0, 4), (5, 6)], [(2, 5), (3, 9)]]
HELD_OUT = [[(2, 5), (1, 3), (3, 8)], [(4, 6)]]  # each rank's batches
OPTIONS = {"loss": "causal-lm", "lr": 0.01}


def tokens(rows, length):
    ids = np.random.default_rng([rows, length]).integers(VOCABULARY, size=(rows, length))
    labels = np.where(ids % 5, ids, -100)
    return {"ids": ids, "labels": labels}


class Loader:
    """As a DataLoader with a DistributedSampler. Rank 1 has a batch fewer."""

    def __init__(self, rank):
        self.rank, self.sampler, self.epoch = rank, self, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 - self.rank

    def __iter__(self):
        return (tokens(2 + self.rank + at, 4 + self.epoch) for at in range(len(self)))


def refusal(call, *arguments):
    try:
        call(*arguments)
    except graphshard.GraphshardError as error:
        return str(error)


def failing():
    yield tokens(1, 4)
    raise OSError("the disk is gone")


def main(rank, mesh):
    report, options = {}, OPTIONS | {"mesh": mesh, "local_batches": True}
    with graphshard.Trainer("in.onnx", accumulate=2, **options) as trainer:
        good = tokens(2, 4)
        report["errors"] = [
            refusal(trainer.step, {"ids": good["ids"]} if rank else good),
            refusal(trainer.step, good | {"ids": good["ids"] + 99 * rank}),
            refusal(trainer.step, {} if rank else None),
            refusal(trainer.evaluate, failing() if rank else [good] * 3),
        ]
        report["steps"] = [vars(trainer.step(tokens(*shapes[rank]))) for shapes in SHAPES]
        report["held_out"] = trainer.evaluate(tokens(*shape) for shape in HELD_OUT[rank])
        asked = [tokens(*shapes[rank])["ids"] for shapes in SHAPES[1:]]
        report["logits"] = [trainer.predict({"ids": ids})["logits"].tolist() for ids in asked]
        trainer.save("out.onnx")

    def stop_alone(training):
        if rank and training.steps == 3:
            training.stop()

    options |= {"data": Loader(rank), "epochs": 3, "schedule": "linear", "checkpoint": "saved"}
    options |= {"eval_data": [tokens(*shape) for shape in HELD_OUT[rank]], "keep_best": True}
    first = graphshard.train("in.onnx", "cut.onnx", watch=stop_alone, **options)
    rest = graphshard.train("in.onnx", "run.onnx", resume=True, **options)
    report |= {"stopped": first.steps, "history": first.history + rest.history}
    Path(f"rank-{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main(int(os.environ.get("RANK") or os.environ["PMI_RANK"]), sys.argv[2])
