"""Where bytes live: on this machine, or behind a URL. Checkpoints and data sets both build on this.

paths       reads what users give (a path, a URL, a pattern) as `local` or `remote` locations
sources     what a location offers, and one version of a file's bytes; `regions` are arrays within those
cloud, web  the clients behind a URL; `requests` has what they share
cache       what data sets keep on disk, with `row_cache` for fetched rows; `progress` shows long work
rows        the rows of a data set behind URLs
advice      what a file is when it is not what was expected
save_order  which of several saves to one place stays, and what a load must wait for
turns       how many loads run at once
"""
