"""A user's script, for any launcher: `joining.py SCENE FOLDER`. It prints what it finds."""

import os
import signal
import sys
import time
from pathlib import Path

import onnxruntime

import graphshard
from graphshard.runtime.launch.launcher import find_launcher
from tests.format.handmade import parse
from tests.runtime.samples import PLAIN_DECODER, check_decoder, decoder_feed

scene, folder = sys.argv[1], Path(sys.argv[2])
rank = find_launcher().rank
feed = decoder_feed([1, 2, 3])


def report(work):
    try:
        work()
    except graphshard.GraphshardError as error:
        with (folder / f"errors-{rank}.txt").open("a") as file:
            print(type(error).__name__, error, file=file)


if scene == "works":
    with graphshard.Session(folder / "out.onnx", threads=2) as session:
        onnxruntime.InferenceSession(parse(PLAIN_DECODER).SerializeToString())
        y, handle = session.run(None, feed, keep=["present"])
        report(lambda: session.run(None, decoder_feed([1, 2, 50])))
        report(lambda: session.run(None, feed | ({"extra": 1} if rank else {})))
        report(lambda: session.run(None, decoder_feed([rank])))
        report(lambda: graphshard.Session(folder / ("other.onnx" if rank else "out.onnx")))
        report(lambda: graphshard.Session(folder / ("absent.onnx" if rank else "out.onnx")))
        report(lambda: graphshard.Session(folder / "four.onnx"))
        check_decoder([y, handle.numpy()], feed)
        check_decoder(session.run(None, feed), feed)
    graphshard.run(folder / "out.onnx", feed, folder / f"written-{rank}.npz")
elif scene in ("killed-last", "lingers"):
    graphshard.Session(folder / "out.onnx", timeout=1).run(None, feed)
    if rank == 1 and scene == "killed-last":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3 * rank)
    print("finished")
else:
    session = graphshard.Session(folder / "out.onnx", timeout=2 if scene == "stalls" else None)
    if rank == 1:
        if scene == "raises":
            raise ValueError("a bug of the script's")
        if scene == "stalls":
            time.sleep(600)
        sys.exit(int(scene.removeprefix("exits-")))
    session.run(None, feed)
