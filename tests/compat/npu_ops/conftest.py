import sys
from pathlib import Path

# PyPI's torchvision loads no ops beside a CPU build of torch. The long-term environment has one
# that does, and tests/backends/npu/test_long_term.py runs the folder there.
collect_ignore = [] if Path(sys.prefix).name == ".venv-npu-lts" else ["with_torchvision"]
