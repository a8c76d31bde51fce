"""Runs a PyOpenCL kernel on aiotensor's device memory, one slice at a time while the others cross.

python examples/opencl_kernel.py [opencl:N]
"""

import sys

import numpy as np
import pyopencl as cl

import aiotensor as at

# A tensor lies somewhere inside a larger buffer, so a kernel takes each operand's byte offset too.
SOURCE = """
kernel void add_scaled(global char* y_buffer, ulong y_offset, global const char* x_buffer, ulong x_offset,
                       float scale) {
    global float* y = (global float*)(y_buffer + y_offset);
    global const float* x = (global const float*)(x_buffer + x_offset);
    y[get_global_id(0)] += scale * x[get_global_id(0)];
}
"""


def operand(handle: at.DeviceHandle) -> tuple[cl.Buffer, np.uint64]:
    buffer, offset = handle.address
    return cl.Buffer.from_int_ptr(buffer), np.uint64(offset)


async def main(rt: at.Runtime, queue: cl.CommandQueue, add_scaled: cl.Kernel) -> None:
    values = np.random.default_rng(0).random((8, 100_000), np.float32)
    x = rt.tensor(values, on_device=True)
    y = rt.full(values.shape, 1, on_device=True)

    results = []
    for row in range(len(values)):
        async with x[row].on_device(stream=queue) as read, y[row].on_device(True, queue) as written:
            add_scaled(queue, written.shape, None, *operand(written), *operand(read), np.float32(2))
        results.append(y[row].numpy())  # queued behind the kernel, which may not have started yet

    np.testing.assert_allclose([await result for result in results], 1 + 2 * values, rtol=1e-6)
    print(f"y += 2x on {rt.device} ({queue.device.name}) matches NumPy")


if __name__ == "__main__":
    with at.Runtime(sys.argv[1] if len(sys.argv) > 1 else "opencl") as runtime:
        context = cl.Context.from_int_ptr(at.opencl_context(runtime.device))
        program = cl.Program(context, SOURCE).build()
        at.run(main(runtime, cl.CommandQueue(context), program.add_scaled))
