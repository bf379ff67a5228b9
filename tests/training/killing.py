"""Runs a command, and kills one of its ranks at a set point: `killing.py MOMENT PIDS_FILE ARGS`."""

import os
import signal
import sys
from pathlib import Path

from graphshard import Trainer
from graphshard.cli import main
from graphshard.training.checkpoint import folders

moment, pids_file = sys.argv.pop(1), Path(sys.argv.pop(1))
step, begin = Trainer.step, folders.begin


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [*children, *(each for child in children for each in descendants(child))]


def kill_a_rank():
    processes = descendants(os.getpid())
    pids_file.write_text(" ".join(map(str, processes)))
    os.kill([pid for pid in processes if not descendants(pid)][-1], signal.SIGKILL)


def kill_before_step_8(trainer, batch):
    if trainer.steps == 7:
        kill_a_rank()
    return step(trainer, batch)


def kill_within_checkpoint_10(root, steps, model):
    begin(root, steps, model)
    if steps == 10:
        kill_a_rank()


if moment == "step":
    Trainer.step = kill_before_step_8
else:
    folders.begin = kill_within_checkpoint_10
main()
