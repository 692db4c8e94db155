"""The code that runs in the zygote and its descendants. It imports little: every page is paid for on each fork."""
