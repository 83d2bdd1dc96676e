pip install -q torch==2.13.0 transformers ray==2.61.0
