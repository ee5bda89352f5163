"""Running `dunnock` as a user does, in a process of its own."""

import subprocess
import sys

DUNNOCK = [sys.executable, "-m", "dunnock"]


def dunnock_command(*arguments, stdin=b"", **settings):
    """The exit status, standard output and standard error."""
    command = [*DUNNOCK, *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, timeout=120, check=False, **settings
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def started(*arguments, **streams):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*DUNNOCK, *map(str, arguments)], **pipes | streams)
