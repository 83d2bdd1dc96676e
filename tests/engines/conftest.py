import pytest

pytest.register_assert_rewrite("engines.benchmark_checks", "engines.contract", "vllm_engine", "sglang_engine")
