"""Tools that measure and check the kernels of this checkout, whether or not it is installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEST_SUPPORT = ROOT / "tests" / "support"  # the strict interpreter, and the tests' inputs and tolerances

if str(ROOT / "kernels") not in sys.path:
    sys.path.insert(0, str(ROOT / "kernels"))
