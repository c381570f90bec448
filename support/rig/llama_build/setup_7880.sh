#!/bin/sh
# Install llama.cpp's build 7880 for the virtual cards in DIR, from conda-forge. Needs gcc and micromamba.
set -eu
[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
command -v micromamba >/dev/null || { echo "Install micromamba first: it fetches llama.cpp." >&2; exit 2; }

rm -rf "$1"
CONDA_OVERRIDE_CUDA=12.9 micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
    'llama.cpp=7880=cuda*' cuda-cudart-dev_linux-64=12.9 cuda-crt-dev_linux-64=12.9
# It needs a library of its own, for CUDA 12.
mkdir "$1/vgpu"
"${CC:-gcc}" -O2 -Wall -Werror -shared -fPIC -Wl,-Bsymbolic -DFOR_LLAMA_CPP \
    -isystem "$1/targets/x86_64-linux/include" -o "$1/vgpu/libcuda.so.1" "$(dirname "$0")/../vgpu.c"
