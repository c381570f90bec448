"""What the tests and the benchmarks share: the virtual cards, the checkpoint generators and the record of outputs."""
