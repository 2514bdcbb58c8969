"""From a kernel and the types of its arguments to machine code, for any GPU and without one."""
