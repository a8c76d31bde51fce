"""One table of functions per kind of device."""
