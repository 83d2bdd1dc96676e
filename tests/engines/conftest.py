import pytest

pytest.register_assert_rewrite(
    "engines.benchmark_checks", "engines.contract", "engines.served_runs", "vllm_engine", "sglang_engine"
)
