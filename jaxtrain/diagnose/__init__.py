"""Look at a set-up before a run, and at its directory after one."""
