"""What NCCL takes of /dev/shm, and what is chosen so that it fits.

The figures are from NCCL 2.29.7's source (`proxy.cc`, `transport/shm.cc`, `misc/shmutils.cc`). Files take whole pages.
"""

import pytest

from mainstay.engine.distributed import rendezvous
from mainstay.engine.distributed.transport import GLOO, NCCL, PLAIN_NCCL, Links, choose, shm_bytes

MIB = 1 << 20
DOCKER = 64 * MIB
PCIE = Links(DOCKER)
RANKS = (2, 4, 8)


@pytest.mark.parametrize(("ranks", "wanted"), [(2, 68_427_776), (4, 136_855_552), (8, 273_711_104)])
def test_sockets_take_a_pool_of_34_210_176_bytes_for_each_rank(ranks, wanted):
    assert shm_bytes(ranks, PCIE, {"NCCL_SHM_DISABLE": "1"}) == wanted > DOCKER


@pytest.mark.parametrize(("ranks", "wanted"), [(2, 38_600_704), (4, 77_201_408), (8, 154_402_816)])
def test_a_connection_takes_9_637_892_bytes_at_one_end_and_4100_at_the_other(ranks, wanted):
    assert shm_bytes(ranks, PCIE, {"NCCL_ALGO": "Ring", "NCCL_MAX_NCHANNELS": "2"}) == wanted


@pytest.mark.parametrize(("ranks", "takes"), [(2, 107_028_480), (4, 271_958_016), (8, 563_216_384)])
def test_without_the_virtual_memory_api_the_sum_bounds_what_nccl_takes(ranks, takes):
    """It then makes its trees too, whose connections may be those of the ring."""
    assert takes <= shm_bytes(ranks, Links(DOCKER, cumem=False), {"NCCL_MAX_NCHANNELS": "2"}) < 1.5 * takes


@pytest.mark.parametrize(
    ("ranks", "channels", "buffer_mib", "wanted"), [(2, 4, 4, 38_404_096), (4, 4, 2, 43_253_760), (8, 2, 2, 43_253_760)]
)
def test_pcie_cards_fit_a_container_s_64_mb(ranks, channels, buffer_mib, wanted):
    name, variables, needed, _ = choose(ranks, PCIE, {})
    assert (name, needed) == (NCCL, wanted)
    assert (variables["NCCL_MAX_NCHANNELS"], variables["NCCL_BUFFSIZE"]) == (str(channels), str(buffer_mib * MIB))


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("links", [Links(DOCKER, nvlink=True), Links(0, cumem_host=True)], ids=["nvlink", "cumem-host"])
def test_nccl_is_left_as_it_is_where_it_needs_no_files(ranks, links):
    assert choose(ranks, links, {})[:2] == (NCCL, {})


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("best", [NCCL, PLAIN_NCCL])
def test_whatever_is_free_the_choice_fits_it_and_never_forces_sockets(ranks, best):
    for free in range(0, 400 * MIB, MIB):
        for links in (Links(free), Links(free, cumem=False), Links(free, cumem_host=True), Links(free, nvlink=True)):
            name, variables, *_ = choose(ranks, links, {}, best)
            assert "NCCL_SHM_DISABLE" not in variables
            assert name == GLOO or shm_bytes(ranks, links, variables) <= free
        assert (choose(ranks, Links(free), {}, best).name == GLOO) == (free < ranks * 868_352)


def test_the_user_s_variables_win_and_count():
    name, variables, needed, _ = choose(4, PCIE, {"NCCL_BUFFSIZE": "0x800000"})
    assert (name, "NCCL_BUFFSIZE" in variables, variables["NCCL_MAX_NCHANNELS"]) == (NCCL, False, "1")
    assert 4 * 8 * MIB < needed <= DOCKER
    assert choose(2, PCIE, {"NCCL_SHM_DISABLE": "1"}).name == GLOO
    assert choose(2, Links(1 << 30), {"NCCL_SHM_DISABLE": "1"})[:2] == (NCCL, {})
    assert choose(8, Links(DOCKER, nvlink=True), {"NCCL_P2P_DISABLE": "1"}).shm_bytes > 40_000_000
    assert choose(2, Links(DOCKER, cumem_host=True), {"NCCL_CUMEM_HOST_ENABLE": "0"}).shm_bytes == 38_404_096


def test_ranks_keep_to_loopback():
    variables = rendezvous.environment({"NCCL_SOCKET_IFNAME": "eth0", "NCCL_RAS_ENABLE": "1"}, "lo")
    assert (variables["NCCL_SOCKET_IFNAME"], variables["GLOO_SOCKET_IFNAME"]) == ("=lo", "lo")
    assert "NCCL_RAS_ENABLE" not in variables
