"""A program that has never heard of nvrtcpool. It answers each call on its socket with NVRTC, in a fresh process.

By itself it is the oracle. Under `nvrtcpool run`, it is the program that is served.
"""

import os
import resource
import signal
import sys
from multiprocessing.connection import Listener

from direct import Direct

Direct(sys.argv[2], ())  # loading it once saves time, and this process never compiles
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
with Listener(sys.argv[1]) as listener:
    print(os.environ.get("NVRTCPOOL_SERVER"), flush=True)
    while True:
        with listener.accept() as connection:
            if os.fork() == 0:
                try:
                    directory, toolkit, arguments = connection.recv()
                    os.chdir(directory)
                    library = Direct(*toolkit)
                    connection.send(os.getpid())
                    connection.send(library.compile(**arguments))
                finally:
                    os._exit(0)
