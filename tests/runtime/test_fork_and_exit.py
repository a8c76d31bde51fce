"""A process that forks, or ends with work pending, neither hangs nor crashes. Each test is a process."""

import signal
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import asyncio, os, sys
import numpy as np
import aiotensor as at

def leave_work_pending():
    global rt, gate, held, busy, exported
    rt = at.Runtime(sys.argv[1])
    gate = rt.event()
    exported = np.asarray(rt.zeros(4).wait()), rt.zeros(4).wait().__dlpack__()
    held = rt.full(4, 1, after=gate)
    busy = rt.empty(32 << 20, "uint8", on_device=True)
    for _ in range(copies):
        busy.copy_from(source)

source = np.ones(32 << 20, np.uint8)
copies = 4
"""


def start(device, program, before=""):
    text = textwrap.dedent(before) + PRELUDE + textwrap.dedent(program)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", text, device]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome(process):
    try:
        output, errors = process.communicate(timeout=30)
    finally:
        process.kill()
    return process.returncode, output, errors


def test_a_fork_during_a_copy_leaves_the_parent_whole_and_tells_the_child(device):
    program = """
        leave_work_pending()
        read = held.numpy()
        if os.fork() == 0:
            import signal
            signal.alarm(20)
            with at.Runtime("cpu") as fresh:
                uses = [lambda: rt.zeros(1), rt.synchronize, busy.clear, busy.wait, busy.free, read.wait]
                uses += [gate.set_result, lambda: fresh.zeros(1, after=gate), lambda: fresh.tensor(held)]
                for use in uses:
                    try:
                        use()
                    except RuntimeError as error:
                        assert "fork" in str(error), error
                    else:
                        raise AssertionError(use)
                assert at.run(asyncio.wait_for(fresh.full(1 << 20, 2).numpy(), 20)).min() == 2
            rt.close()
            sys.exit(0)
        assert os.wait()[1] == 0
        gate.set_result(None)
        assert busy.numpy().wait().all() and read.wait().all()
        rt.close()
    """
    assert outcome(start(device, program)) == (0, "", "")


def test_returning_with_work_pending_exits_cleanly(device):
    program = """
        async def main():
            leave_work_pending()
            await asyncio.wait([held.numpy(), busy.to_host()], timeout=0.001)
        at.run(main())
    """
    assert outcome(start(device, program))[:2] == (0, "")


def test_raising_inside_a_lease_with_work_pending_exits_with_that_error(device):
    program = """
        leave_work_pending()
        with rt.zeros(4).on_host(write=True):
            raise KeyError("mine")
    """
    status, _, errors = outcome(start(device, program))
    assert status == 1 and "KeyError: 'mine'" in errors


@pytest.mark.parametrize("wait", ["print(flush=True); held.wait()", "at.run(main())"])
def test_ctrl_c_ends_a_wait_and_the_process(device, wait):
    program = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
        async def main():
            print(flush=True)  # no sooner: Ctrl-C while asyncio's Runner starts may become a CancelledError
            await held
        leave_work_pending()
        {wait}
    """
    process = start(device, program)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    status, _, errors = outcome(process)
    assert status == -signal.SIGINT and "KeyboardInterrupt" in errors


def test_an_exit_handler_that_runs_after_the_threads_have_stopped_does_not_hang(device):
    before = """
        import atexit

        @atexit.register
        def late():
            last.wait()
            try:
                with at.Runtime("cpu"):
                    pass
            except at.ClosedError as error:
                print(error)
            rt.close()
    """
    status, output, _ = outcome(start(device, "leave_work_pending(); last = busy.clear()", before))
    assert (status, output) == (0, "Runtime: the interpreter is exiting\n")


def test_a_daemon_thread_may_be_at_work_when_the_process_exits(device):
    program = """
        import threading
        copies = 1
        leave_work_pending()
        threading.Thread(target=held.wait, daemon=True).start()
        busy.wait()
    """
    assert outcome(start(device, program))[0] == 0
