from registered import clean_process, install, write  # noqa: F401
