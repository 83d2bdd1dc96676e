"""`make gpu-report`: driver.py starts each job as a process of worker.py, which runs one stage."""
