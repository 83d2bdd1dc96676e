pip install -q torch==2.13.0 transformers
DS_ACCELERATOR=cpu pip install -q deepspeed==0.20.3
