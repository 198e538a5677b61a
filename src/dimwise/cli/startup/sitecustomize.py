"""Replaces `dimwise.pth` and `dimwise.start` where Python reads neither (`pip install --target`).

`dimwise torch` puts this directory on PYTHONPATH. This module removes it from `sys.path` again, and
imports the `sitecustomize` that it shadows.
"""

import importlib
import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if os.environ.get("DIMWISE") == "1" and importlib.util.find_spec("_dimwise_autoinstall"):
    importlib.import_module("_dimwise_autoinstall").install_import_hook()

_this_module = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this_module
