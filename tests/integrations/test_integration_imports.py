"""The adapters import no more than they need."""

import subprocess
import sys

from checkout import child_environment


def test_no_other_library_is_imported(tmp_path):
    script = "import sys, chunked_attn.integrations.fla; print({'transformers', 'fla'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=child_environment())
    assert output.strip() == b"set()"
