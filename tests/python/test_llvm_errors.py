"""LLVM's fatal errors must not end the user's Python."""

import os
import subprocess
import sys

# An option of LLVM's that names no pass is a fatal error wherever a thread next generates code.
SCRIPT = """
import ctypes, pytest, torch, gradplan
from gradplan import _native

def set_option(option):
    _native._library().LLVMParseCommandLineOptions(2, (ctypes.c_char_p * 2)(b"test", option), None)

def many_kernels(x):
    return [x[:rows].softmax(0) @ x for rows in range(2, 12)]

x = torch.randn(12, 12)
set_option(b"-stop-after=nonsense")
for target in ("cpu", "cuda"):
    with pytest.raises(gradplan.InternalError, match="LLVM: .*nonsense"):
        gradplan.compile_function(many_kernels, x, target=target)
set_option(b"-stop-after=")
torch.testing.assert_close(gradplan.compile_function(many_kernels, x)(x), many_kernels(x))
"""


def test_a_fatal_error_is_an_exception_and_the_next_step_compiles():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
