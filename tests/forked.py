"""Commands in child processes that are forked from a server, which has done the slow imports."""

import multiprocessing
import os
import resource
import signal

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["simgnn.cli.commands", "simgnn.training.run", "scipy.spatial"])


def _run_command(arguments, stderr, directory, max_file_bytes):
    from simgnn.cli.commands import app

    os.dup2(stderr.fileno(), 2)
    os.chdir(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    if max_file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    app(arguments, prog_name="simgnn")


class ForkedCommand:
    """Starts `simgnn ARGUMENTS`. `process` is its multiprocessing.Process."""

    def __init__(self, *arguments, directory=".", max_file_bytes=None):
        self._stderr, child_stderr = _CONTEXT.Pipe(duplex=False)
        options = child_stderr, os.fspath(directory), max_file_bytes
        self.process = _CONTEXT.Process(
            target=_run_command, args=([*map(str, arguments)], *options)
        )
        self.process.start()
        child_stderr.close()

    def wait_for_exit(self, timeout=120):
        """Return the exit status and standard error, which must fit in a pipe's buffer."""
        self.process.join(timeout)
        status = self.process.exitcode
        self.process.kill()
        assert status is not None, f"the command ran for more than {timeout} s"
        os.set_blocking(self._stderr.fileno(), False)
        with self._stderr:
            return status, os.read(self._stderr.fileno(), 2**20).decode()
