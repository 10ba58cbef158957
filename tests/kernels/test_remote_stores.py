"""`async_store` to a CTA that is named by its rank."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import async_store, cluster, mbarrier

pytestmark = pytest.mark.target("sm_90")


@gluon.jit
def pass_on(x, WAITS: gl.constexpr, CTAS: gl.constexpr = 4):
    layout = gl.BlockedLayout([2], [32], [4], [0])
    at = x + gl.program_id(0) * 128 + gl.arange(0, 128, layout)  # two warps hold copies, which must not be sent
    inbox = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    landed = mbarrier.allocate_mbarrier()
    mbarrier.init(landed, 1)
    mbarrier.expect(landed, inbox.nbytes)
    cluster.barrier()
    async_store(inbox, gl.load(at), landed, cta=(cluster.rank() + 1) % CTAS)
    if WAITS:
        mbarrier.wait(landed, 0)
    gl.store(at, inbox.load(layout))


@pytest.mark.parametrize("ctas", [3, 4])
def test_each_cta_sends_to_its_neighbour(ctas):
    x = np.arange(256 * ctas, dtype="int32").reshape(2, ctas, 128)
    want = np.roll(x, 1, axis=1)
    pass_on[(2 * ctas,)](x, True, ctas, cluster_size=ctas)
    np.testing.assert_array_equal(x, want)


@pytest.mark.emulator
def test_reading_before_the_wait_is_a_race():
    with pytest.raises(gluon.KernelFault):
        pass_on[(4,)](np.zeros(512, "int32"), False, cluster_size=4)


@pytest.mark.parametrize("options", [{"cluster_size": 0}, {"cluster_size": 17}, {"cluster_size": 3, "num_ctas": 2}])
def test_clusters_that_cannot_be(options):
    with pytest.raises(gluon.CompilationError, match="cluster_size must be"):
        pass_on[(51,)](np.zeros(8192, "int32"), True, **options)
