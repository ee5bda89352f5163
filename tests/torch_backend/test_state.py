"""The engine's tests of recurrent state, with the state on the device."""

import pytest
from engine import test_state

for name in [
    "load",
    "test_the_back_ends_agree",
    "test_samples_fork_one_prefill_and_no_prefix_is_reused",
    "test_a_restarted_window_forgets_its_state",
    "test_cache_mb_limits_slots_and_state_alone_takes_no_pages",
    "test_ctrl_c_in_a_step_leaves_other_states_sound",
    "test_a_step_that_is_cut_short_is_never_run_again",
    "test_a_two_way_prefix_is_refused",
]:
    globals()[name] = getattr(test_state, name)
load_natively = test_state.load_plan


@pytest.fixture
def load_plan(load_natively, device):
    def load(whole, backend="torch", **settings):
        place = device if backend == "torch" else "cpu"
        return load_natively(whole, backend=backend, device=place, **settings)

    return load


def test_these_do_run_on_torch(load):
    assert load().backend == "torch"
