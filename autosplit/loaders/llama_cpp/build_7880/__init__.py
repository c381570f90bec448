"""The compute buffer and the pool of llama.cpp's build 7880, whose graphs and kernels differ from today's."""
