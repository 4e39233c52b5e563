"""One module for each library that can compute a network's logits. base.py has the contract."""
