import os
import threading

import pytest
import torch

from interp.utils.threads import create_torch_thread_pool


def copy_on_threads():
    torch_calls_start = threading.Barrier(4)

    def copy_tensor(_):
        torch_calls_start.wait()
        return torch.ones(300, 300).T.contiguous()

    with create_torch_thread_pool(4) as executor:
        list(executor.map(copy_tensor, range(4)))


def get_exit_status_in_fork(function):
    if child_pid := os.fork():
        return os.waitpid(child_pid, 0)[1]
    try:
        function()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_threads_of_a_forked_process_can_call_torch():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # Only then does a new thread configure the process-wide pool.
    try:
        statuses = [get_exit_status_in_fork(copy_on_threads) for _ in range(20)]
    finally:
        torch.set_num_threads(thread_count)
    assert statuses == [0] * 20
