import shlex
import subprocess
import sys

sys.exit(subprocess.call(shlex.join([sys.executable, "server.py", *sys.argv[1:]]), shell=True, executable="bash"))
