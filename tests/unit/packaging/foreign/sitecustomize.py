"""On PYTHONPATH, this takes from every Python what macOS or Windows lacks.

`sys.platform` stays, because the standard library would then look for what only those have.
"""

import errno
import os
import select
import signal
import socket
import subprocess  # noqa: F401  (Its branch for Linux needs some of what goes below.)
import sys

_MODULES = "fcntl grp pty pwd readline resource syslog termios tty"
_NAMES = {
    os: "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_PATH WNOHANG eventfd fork getegid geteuid "
    "getgid getloadavg getpgid getuid killpg memfd_create pidfd_open pipe2 register_at_fork "
    "sched_getaffinity sched_setaffinity sched_yield setsid sysconf uname",
    select: "POLLERR POLLHUP POLLIN POLLOUT epoll poll",
    signal: "SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGTSTP SIGUSR1 "
    "SIGUSR2 SIGWINCH SIG_BLOCK alarm pthread_sigmask setitimer",
    socket: "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL SCM_RIGHTS SO_PEERCRED",
}


def _hide_kernel_files(event, arguments):
    path = str(arguments[0]) if event in ("open", "os.listdir", "os.scandir") else ""
    if path.split("/")[:2] in (["", "proc"], ["", "sys"]):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"  # Or NumPy, seeing Linux, calls os.uname.
sys.modules.update(dict.fromkeys(_MODULES.split()))
for module, names in _NAMES.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.addaudithook(_hide_kernel_files)
