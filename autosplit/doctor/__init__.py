"""`autosplit doctor`: checks of this machine, and the reading of failure logs."""
