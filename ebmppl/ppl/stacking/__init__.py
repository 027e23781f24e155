"""Layer-wise pretraining, and the networks that it gives."""
