"""Stored formats and the I/O logic that depends only on them. Every release must read all earlier formats."""

import os

type FilePath = str | os.PathLike[str]
