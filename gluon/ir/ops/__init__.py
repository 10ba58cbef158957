"""The portable operations. Vendors declare theirs in their own packages."""

from gluon.ir.ops import probes  # noqa: F401  (lets the parser read them)
from gluon.ir.ops.arith import *  # noqa: F403
from gluon.ir.ops.assembly import *  # noqa: F403
from gluon.ir.ops.collective import *  # noqa: F403
from gluon.ir.ops.control import *  # noqa: F403
from gluon.ir.ops.flags import *  # noqa: F403
from gluon.ir.ops.memory import *  # noqa: F403
from gluon.ir.ops.scattered import *  # noqa: F403
from gluon.ir.ops.shared import *  # noqa: F403
from gluon.ir.ops.tensor import *  # noqa: F403
