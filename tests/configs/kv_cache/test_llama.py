import pytest

from tests.helpers import kernels
from xnnconfigs.configs.kv_cache import llama
from xnnconfigs.testing import check
from xnnconfigs.testing.collecting import cases_of


@pytest.mark.parametrize("case", cases_of(llama.llama_ops))
def test_no_llama_kernel_and_no_copy_is_left(case):
    used = kernels(check(case, flow="lower").buffer)
    assert not any(name.startswith("llama::") for name in used)
    assert (used.count("aten::index_put_"), used.count("aten::empty")) == (2, 4)


@pytest.mark.parametrize("off", ["llama_ops", "kv_cache"])
def test_switching_it_off_keeps_the_ops(off):
    case = cases_of(llama.llama_ops)[0]
    case.delegates = case.may_stay = None
    outcome = check(case, flow="lower", cpu="host", disable=[off])  # The Arm wheel lacks them.
    assert "llama::sdpa_with_kv_cache" in kernels(outcome.buffer)
