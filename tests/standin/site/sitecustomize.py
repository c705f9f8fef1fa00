"""Hides the packages that a stand-in's interpreter is meant to lack."""

import os
import sys

sys.modules.update(dict.fromkeys(os.environ.get("STANDIN_WITHOUT", "").split()))
