"""A job's files on disk: finding them, and compiling the job among copies of them in another place.

Packs, bundles and Ray all go the same way. In reading order:

    tree.py      `Tree`: the user's files and folders that a job depends on, as a value
    search.py    finds a job's headers without compiling it
    collect.py   makes a tree from what a compile read
    mirror.py    maps a job's paths to paths below another folder
    copy.py      `Copy`: writes a tree there, and points a request at it
    exact.py     `ExactCompile`: checks that compiling among a copy made no difference

`fingerprints.py` uses the search to tell whether a job's headers have changed since an earlier sweep.
"""
