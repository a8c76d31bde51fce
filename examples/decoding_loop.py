"""A decoding loop that keeps each step's state and token in TensorArrays, and stacks them at the end.

Usage: python examples/decoding_loop.py [device]
"""

import sys

import numpy as np

import aiotensor as at

VOCABULARY, WIDTH, MOST_STEPS, END = 50, 64, 200, 0


class Decoder:
    """A small recurrent network with random weights, standing in for a real model."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.embedding = self.random.standard_normal((VOCABULARY, WIDTH), "float32")
        self.recurrence = self.random.standard_normal((WIDTH, WIDTH), "float32") / WIDTH**0.5

    def step(self, state: np.ndarray, token: int) -> tuple[np.ndarray, int]:
        state = np.tanh(state @ self.recurrence + self.embedding[token])
        scores = self.embedding @ state / WIDTH + self.random.gumbel(size=VOCABULARY)
        return state, int(scores.argmax())


async def main(device: str) -> None:
    decoder = Decoder()
    async with at.Runtime(device) as rt:
        states = at.TensorArray(rt, WIDTH, "float32", on_device=True)
        tokens = at.TensorArray(rt, (), "int32", max_size=MOST_STEPS)
        for prompt in 7, 21, 35:
            state, token = np.zeros(WIDTH, "float32"), prompt
            while token != END and len(tokens) < MOST_STEPS:
                state, token = decoder.step(state, token)
                states.append(state)  # not awaited: it is uploaded while the next step is computed
                tokens.append(token)

            history, padded = states.stack(), tokens.stack(pad=True)
            states.clear()  # the next prompt reuses the memory, and the stacks keep their values
            tokens.clear()
            assert np.array_equal(await history[-1].numpy(), state)
            print(
                f"prompt {prompt}: states {history.shape} in {states.allocated} slots on {rt.device}, "
                f"tokens {padded.shape} starting {await padded[:6].numpy()}"
            )
        await states.free()
        await tokens.free()


if __name__ == "__main__":
    at.run(main(sys.argv[1] if len(sys.argv) > 1 else "auto"))
