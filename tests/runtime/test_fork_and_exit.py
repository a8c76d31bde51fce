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


def test_exit_finishes_work_that_waits_for_memory_beside_work_that_cannot_end(tmp_path):
    program = f"""
        import time
        rt = at.Runtime("cpu", host_limit=4096)
        never = rt.run(print, after=(gate := rt.event()))
        rt.run(lambda _: time.sleep(0.1), rt.zeros(4096, "uint8"))
        out = rt.wrap(np.memmap({str(tmp_path / "out")!r}, np.uint8, "w+", shape=4096))
        out.copy_from(rt.full(4096, 7, "uint8"))
    """
    assert outcome(start("cpu", program)) == (0, "", "")
    assert (tmp_path / "out").read_bytes() == b"\7" * 4096


def test_exit_finishes_the_work_of_a_runtime_that_was_dropped():
    program = """
        import time
        at.Runtime("cpu").run(lambda: (time.sleep(0.1), print("done")))
    """
    assert outcome(start("cpu", program)) == (0, "done\n", "")


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_a_child_of_multiprocessing_finishes_its_work_and_reports_a_loss(tmp_path, method):
    (tmp_path / "main.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys, threading, time
            import aiotensor as at
            from aiotensor import exiting

            def child(status):
                rt = at.Runtime("cpu")
                exiting.after_work(exiting.fail)
                threading.Timer(0.05, rt.run, [lambda: (time.sleep(0.05), print("done"))]).start()
                sys.exit(status)

            if __name__ == "__main__":
                for status in 0, 3:
                    process = multiprocessing.get_context(sys.argv[1]).Process(target=child, args=[status])
                    process.start()
                    process.join()
                    print(process.exitcode, flush=True)
        """)
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "main.py", method], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (0, "done\n1\ndone\n3\n"), done.stderr


def test_a_failure_at_exit_sets_the_status_after_pythons_own_clean_up():
    before = "import atexit; atexit.register(print, 'last')\n"
    program = "from aiotensor import exiting; exiting.after_work(exiting.fail)"
    assert outcome(start("cpu", program, before)) == (1, "last\n", "")


def test_a_stuck_call_on_a_pool_does_not_hold_up_the_exit():
    program = """
        import threading
        from aiotensor import threads
        threads.GRACE = 0.01
        threads.ThreadPool(1, "test").submit(threading.Event().wait)
    """
    assert outcome(start("cpu", program)) == (0, "", "")


def test_work_that_is_finished_at_exit_may_use_a_pool():
    program = """
        from aiotensor import exiting, threads
        exiting.before_exit(lambda: threads.ThreadPool(1, "test").submit(print, "done").result())
    """
    assert outcome(start("cpu", program)) == (0, "done\n", "")


def test_ctrl_c_abandons_a_function_that_holds_up_the_exit():
    program = """
        import signal, threading
        from aiotensor import exiting
        signal.signal(signal.SIGINT, signal.default_int_handler)
        exiting._PATIENCE = 0
        (rt := at.Runtime("cpu")).run(threading.Event().wait)
    """
    process = start("cpu", program)
    assert "Exit is waiting for queued work, which Ctrl-C abandons" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert outcome(process)[0] == 1
