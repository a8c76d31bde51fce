"""The server of inference_server.py, with the model in a process of its own.

The front end takes requests and decodes images, and never imports PyTorch. Batches reach the model through
shared memory. If either process dies, the other finds out at once.

python examples/model_process.py --port 8080
curl 127.0.0.1:8080/classify --data-binary @cat.jpg
"""

import argparse
import itertools
import multiprocessing
import signal
import socket
from contextlib import suppress

import uvicorn
from fastapi import HTTPException
from inference_server import PREPARE, Classifier, load_model, make_app, read_options

import aiotensor as at


async def answer_batches(sock: socket.socket, options: argparse.Namespace) -> None:
    async with at.Runtime(options.device) as rt, at.Channel(rt, sock) as channel:
        classifier = Classifier(rt, load_model(options.model))
        await channel.send("ready")
        while True:
            number, batch = await channel.receive()
            try:
                reply = {"answers": await rt.run(classifier.top_five, batch, framework="torch")}
            except Exception as error:
                reply = {"error": repr(error)}
            del batch  # which gives its memory back to the front end
            await channel.send((number, reply))


def model_process(sock: socket.socket, options: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # at Ctrl-C, the front end first answers what is under way
    with suppress(EOFError, ConnectionError):  # the front end has gone
        at.run(answer_batches(sock, options))


async def front_end(sock: socket.socket, options: argparse.Namespace) -> None:
    async def infer(jpegs: list[bytes]) -> list[dict[str, float]]:
        batch = await rt.stack(jpegs, convert=PREPARE)
        try:
            await channel.send((number := next(numbers), batch))
            answered, reply = await channel.receive()
            while answered != number:  # a late reply, to a call that was cancelled when its callers had gone
                answered, reply = await channel.receive()
        except (EOFError, ConnectionError):
            server.should_exit = True  # for a supervisor to start both again
            raise HTTPException(503, "the model's process has ended") from None
        if "error" in reply:
            raise RuntimeError(f"the model failed: {reply['error']}")
        return reply["answers"]

    numbers = itertools.count()
    async with at.Runtime("cpu") as rt, at.Channel(rt, sock) as channel:
        await channel.receive()  # once the model is loaded
        async with at.Batcher(infer, 32, max_wait=0.002, max_pending=256) as batcher:
            server = uvicorn.Server(uvicorn.Config(make_app(batcher), "127.0.0.1", options.port))
            await server.serve()


def main() -> None:
    options, (ours, theirs) = read_options(), socket.socketpair()
    model = multiprocessing.get_context("spawn").Process(target=model_process, args=(theirs, options))
    with theirs:
        model.start()
    with suppress(KeyboardInterrupt):
        at.run(front_end(ours, options))
    model.join()
    if model.exitcode:
        raise SystemExit(f"the model's process ended with status {model.exitcode}")


if __name__ == "__main__":
    main()
