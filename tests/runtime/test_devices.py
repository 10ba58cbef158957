import pickle
import threading

import pytest

from gluon_runtime import LaunchError, device, device_of


def test_the_innermost_choice_wins_and_is_undone():
    with device("emu:sm_80") as outer:
        with device("emu:gfx942"), device("emu:sm_80"), device("emu:gfx942"):
            assert (device_of().target, device_of().warp_size) == ("gfx942", 64)
        assert device_of() is outer and pickle.loads(pickle.dumps(outer)) is outer


def test_other_threads_follow_the_environment(monkeypatch):
    def name_in_a_thread():
        names = []
        thread = threading.Thread(target=lambda: names.append(device_of().name))
        thread.start()
        thread.join()
        return names

    with device("emu:sm_80"):
        for name in ("emu:sm_100", "emu:gfx950"):
            monkeypatch.setenv("GLUON_DEVICE", name)
            assert name_in_a_thread() == [name] and device_of().name == "emu:sm_80"


@pytest.mark.parametrize("name", ["gpu", "cpu", "cuda:x", "cuda:-1", "emu:sm_10", "emu:", "sm_90", "", None])
def test_unknown_devices_are_refused(name):
    with pytest.raises(LaunchError, match="device"):
        device(name)
