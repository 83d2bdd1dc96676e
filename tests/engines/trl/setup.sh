# vLLM as for its own tests, beside TRL.
. tests/engines/vllm/setup.sh
pip install -q torch==2.13.0 trl==1.21.0
