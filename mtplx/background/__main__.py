import sys
from pathlib import Path

from mtplx.background.spec import read_spec
from mtplx.background.supervisor import supervise

sys.exit(supervise(read_spec(Path(sys.argv[1]))))
