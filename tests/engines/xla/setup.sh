pip install -q torch==2.9.0 torch_xla==2.9.0 huggingface_hub rich
