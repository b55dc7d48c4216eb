"""Thread pools whose tasks may call torch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def create_torch_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool whose threads initialize torch one at a time.

    A thread's first torch call configures a process-wide pool. In a forked process that call also
    rebuilds the pool without a lock, and a concurrent call fails with "Invalid thread pool".
    """
    lock = threading.Lock()

    def initialize_torch() -> None:
        with lock:
            torch.get_num_threads()

    return ThreadPoolExecutor(thread_count, initializer=initialize_torch)
