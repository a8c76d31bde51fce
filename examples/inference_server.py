"""An image classifier on FastAPI. A bad, surplus or vanished request harms no other.

pip install fastapi uvicorn transformers torch pillow
python examples/inference_server.py --port 8080
curl 127.0.0.1:8080/classify --data-binary @cat.jpg
curl 127.0.0.1:8080/weights -T model.safetensors
"""

import argparse
import asyncio
from contextlib import suppress
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request

import aiotensor as at

PREPARE = at.Image(224, resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class Classifier:
    """One of transformers' image classifiers, whose weights can be replaced while it serves."""

    def __init__(self, rt: at.Runtime, model: Any) -> None:
        self.rt = rt
        self.model = model.to(rt.device).eval().requires_grad_(False)
        # Wrapped, so that the runtime orders writes to the weights against the batches that read them.
        self.weights = {name: rt.wrap(weight) for name, weight in self.model.state_dict().items()}

    async def infer(self, jpegs: list[bytes]) -> list[dict[str, float]]:
        batch = await self.rt.stack(jpegs, convert=PREPARE, on_device=True)
        return await self.rt.run(
            self.top_five, batch, reads=[batch, *self.weights.values()], framework="torch"
        )

    def top_five(self, pixels: Any) -> list[dict[str, float]]:
        scores, classes = self.model(pixels.to(self.rt.device)).logits.softmax(1).topk(5)
        names = [[self.model.config.id2label[number] for number in row] for row in classes.tolist()]
        return [dict(zip(*pair, strict=True)) for pair in zip(names, scores.tolist(), strict=True)]

    async def swap(self, checkpoint: bytes) -> None:
        # Read and checked first, so that a bad checkpoint changes nothing.
        new = {name: self.rt.empty(weight.shape, weight.dtype) for name, weight in self.weights.items()}
        await at.loads(self.rt, checkpoint, into=new)
        # There is no await between these calls, so every batch runs before all of them or after all of them.
        await asyncio.gather(*[weight.copy_from(new[name]) for name, weight in self.weights.items()])


def make_app(batcher: at.Batcher[bytes]) -> FastAPI:
    app = FastAPI()

    @app.post("/classify")
    async def classify(request: Request) -> dict[str, float]:
        answer = asyncio.create_task(batcher(await request.body()))
        # FastAPI does not cancel the handler of a client that leaves. After the body, that is the only news.
        left = asyncio.ensure_future(request.receive())
        left.add_done_callback(lambda _: answer.cancel())
        try:
            return await answer
        except at.FormatError as error:
            raise HTTPException(400, str(error)) from None
        except asyncio.QueueFull:
            raise HTTPException(503, "too many requests are waiting") from None
        except asyncio.CancelledError:
            if not left.done():
                raise
            raise HTTPException(499, "the client left") from None
        finally:
            left.cancel()

    @app.get("/stats")
    async def stats() -> at.BatcherStats:
        return batcher.stats()

    return app


def allow_swaps(app: FastAPI, classifier: Classifier) -> None:
    @app.put("/weights", status_code=204)
    async def swap(request: Request) -> None:
        try:
            await classifier.swap(await request.body())
        except ValueError as error:
            raise HTTPException(400, str(error)) from None


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Serve an image classifier on 127.0.0.1.")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name on Hugging Face, or a folder")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    parser.add_argument("--port", type=int, default=8080)
    return parser.parse_args()


def load_model(name: str) -> Any:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name)
    # Its weights are a mapping of the file, and may be unaligned. A swap needs them in memory of their own.
    model.load_state_dict({key: weight.clone() for key, weight in model.state_dict().items()}, assign=True)
    return model


async def main(options: argparse.Namespace) -> None:
    async with at.Runtime(options.device) as rt:
        classifier = Classifier(rt, load_model(options.model))
        async with at.Batcher(classifier.infer, 32, max_wait=0.002, max_pending=256) as batcher:
            allow_swaps(app := make_app(batcher), classifier)
            await uvicorn.Server(uvicorn.Config(app, "127.0.0.1", options.port)).serve()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        at.run(main(read_options()))
