"""This package holds all the code that runs in the zygote and its descendants.

Every fork pays for each module that is loaded here, so these modules avoid heavy imports. That is why they use
`_socket`, `_signal` and `_thread`, and set `TYPE_CHECKING` themselves instead of importing `typing`.
"""
