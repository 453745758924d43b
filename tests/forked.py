"""Runs `efalaunch` in a fork of a process that has imported it, which saves a second each time."""

import atexit
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import efalaunch.api

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("__main__", __name__, "efalaunch.cli.main"),
        *(api.name for api in pkgutil.iter_modules(efalaunch.api.__path__, "efalaunch.api.")),
    ]
)


def _command(argv, env, cwd, outputs):
    from efalaunch.cli.main import main

    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_WRONLY if number else os.O_RDONLY), number)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv, sys.stdin = argv, os.fdopen(0, closefd=False)
    try:
        main()
    finally:
        atexit._run_exitfuncs()


def run_forked(argv, env, cwd, timeout):
    """As `subprocess.run`, with no input and with both outputs captured as text."""
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        process = _CONTEXT.Process(target=_command, args=(argv, env, cwd, (out.name, err.name)))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(argv, timeout)
        finally:
            process.kill()
        texts = (Path(file.name).read_text() for file in (out, err))
        return subprocess.CompletedProcess(argv, process.exitcode, *texts)
