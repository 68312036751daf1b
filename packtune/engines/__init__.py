"""What trains the runs of a trial. `base.py` is the contract, and `registry.py` lists them."""
