# vLLM's official wheel, without the requirements that only a GPU, audio or video needs.
pip install -q torch==2.13.0 triton ray==2.61.0
pip install -q --no-deps vllm==0.36.0
python tests/engines/requirements_of.py vllm torch pynv flashinfer apache-tvm tilelang nvidia nvtx fastsafetensors \
  instanttensor quack tokenspeed humming | pip install -q --no-warn-conflicts torch==2.13.0 -r /dev/stdin
